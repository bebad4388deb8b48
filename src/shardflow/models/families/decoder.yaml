# What the families have in common: layers of attention and a gated MLP, between an embedding and a head.
axes:
  queries: {count: heads, width: head_dim}
  keys: {count: kv_heads, width: head_dim, noun: KV heads, shared: true}
  routes: {count: experts, noun: experts}
tensors:
  embedding: [embedding_rows, dim]
  layers.{i}.attention.norm: [dim]
  layers.{i}.attention.q: {shape: [queries, dim], bias: qkv_bias}
  layers.{i}.attention.k: {shape: [keys, dim], bias: qkv_bias}
  layers.{i}.attention.v: {shape: [keys, dim], bias: qkv_bias}
  layers.{i}.attention.out: {shape: [dim, queries], bias: out_bias}
  layers.{i}.attention.q_norm: {shape: [head_dim], when: qk_norm}
  layers.{i}.attention.k_norm: {shape: [head_dim], when: qk_norm}
  layers.{i}.mlp.norm: [dim]
  layers.{i}.mlp.gate: {shape: [ffn, dim], bias: mlp_bias, when: &dense not experts or i in dense_layers}
  layers.{i}.mlp.up: {shape: [ffn, dim], bias: mlp_bias, when: *dense}
  layers.{i}.mlp.down: {shape: [dim, ffn], bias: mlp_bias, when: *dense}
  layers.{i}.experts.router: {shape: [routes, dim], when: &sparse experts and i not in dense_layers}
  layers.{i}.experts.{e}.gate: {shape: [expert_ffn, dim], when: *sparse}
  layers.{i}.experts.{e}.up: {shape: [expert_ffn, dim], when: *sparse}
  layers.{i}.experts.{e}.down: {shape: [dim, expert_ffn], when: *sparse}
  norm: [dim]
  head: [vocab, dim]

# Cosmos-Predict1's autoregressive models. Their sizes come from a preset, a params.json or their shapes.
like: [decoder]
proven: [cosmos, cosmos-te]
tensors:
  layers.{i}.cross.norm: {shape: [dim], when: context_dim}
  layers.{i}.cross.q: {shape: [queries, dim], when: context_dim}
  layers.{i}.cross.k: {shape: [keys, context_dim], when: context_dim}
  layers.{i}.cross.v: {shape: [keys, context_dim], when: context_dim}
  layers.{i}.cross.out: {shape: [dim, queries], when: context_dim}
  layers.{i}.cross.q_norm: {shape: [head_dim], when: context_dim and qk_norm}
  layers.{i}.cross.k_norm: {shape: [head_dim], when: context_dim and qk_norm}

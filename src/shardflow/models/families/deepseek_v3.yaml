# Latent attention: queries, keys and values go through low ranks. A head has a plain and a rotary part.
like: [pretrained, deepseek_experts]
model_class: DeepseekV3ForCausalLM
proven: [hf, vllm, sglang, megatron, torchtitan]
config:
  first_k_dense_replace: [count, 3]
  q_lora_rank: [size or null, 1536]
  kv_lora_rank: [size, 512]
  qk_nope_head_dim: [size, 128]
  qk_rope_head_dim: [size, 64]
  v_head_dim: [size, 128]
  rope_interleave: [flag, true]
  topk_method: [text, noaux_tc]
  scoring_func: [text, sigmoid]
sizes:
  kv_heads: heads
  head_dim: v_head_dim
  q_rank: q_lora_rank
  kv_rank: kv_lora_rank
  plain_dim: qk_nope_head_dim
  rotary_dim: qk_rope_head_dim
  has_adjacent_pairs: rope_interleave
  routes_as_transformers: topk_method == 'noaux_tc' and scoring_func == 'sigmoid'
axes:
  latent_queries: {count: heads, width: plain_dim + rotary_dim}
  latent_keys_and_values: {count: heads, width: plain_dim + head_dim}
tensors:
  layers.{i}.attention.k: null
  layers.{i}.attention.v: null
  layers.{i}.attention.q: {shape: [latent_queries, dim], when: not q_rank}
  layers.{i}.attention.q_down: {shape: [q_rank, dim], when: q_rank}
  layers.{i}.attention.q_norm: {shape: [q_rank], when: q_rank}
  layers.{i}.attention.q_up: {shape: [latent_queries, q_rank], when: q_rank}
  layers.{i}.attention.kv_down: [kv_rank + rotary_dim, dim]
  layers.{i}.attention.kv_norm: [kv_rank]
  layers.{i}.attention.kv_up: [latent_keys_and_values, kv_rank]
layouts:
  hf:
    keys:
      $attention.q_a_proj.weight: attention.q_down
      $attention.q_a_layernorm.weight: attention.q_norm
      $attention.q_b_proj.weight: &q_up {holds: attention.q_up, split: 0}
      $attention.kv_a_proj_with_mqa.weight: attention.kv_down
      $attention.kv_a_layernorm.weight: attention.kv_norm
      $attention.kv_b_proj.weight: &kv_up {holds: attention.kv_up, split: 0}
  server:
    # transformers needs none of these, and so may have saved a config without them.
    config: {topk_method: "'noaux_tc'", scoring_func: "'sigmoid'", moe_layer_freq: 1}
    keys:
      $attention.q_proj.weight: &q {holds: attention.q, split: 0}
    cases:
      - {when: not has_adjacent_pairs, refuse: the server ignores that rope_interleave is off}
      - when: not routes_as_transformers
        refuse: with this topk_method or scoring_func, the server would route otherwise than transformers
  vllm:
    names: {scales: $attention.mla_attn.mla_attn}
    keys:
      $attention.mla_attn.q_proj.weight: *q
      $attention.mla_attn.q_a_layernorm.weight: attention.q_norm
      $attention.mla_attn.q_b_proj.weight: *q_up
      $attention.mla_attn.o_proj.weight: {holds: attention.out, split: 1}
    cases:
      - {when: q_rank, keys: {$attention.fused_qkv_a_proj.weight: attention.q_down attention.kv_down}}
  sglang:
    stages: {head: last}
    cases:
      - {when: pp == 1, tie: head}
      - {when: q_rank, keys: {$attention.fused_qkv_a_proj_with_mqa.weight: attention.q_down attention.kv_down}}
  megatron:
    keys:
      $layer.input_layernorm.weight: attention.norm
      $attention.linear_q_proj.weight: *q
      $attention.linear_q_down_proj.weight: attention.q_down
      $attention.linear_q_up_proj.layer_norm_weight: attention.q_norm
      $attention.linear_q_up_proj.weight: *q_up
      $attention.linear_kv_down_proj.weight: attention.kv_down
      $attention.linear_kv_up_proj.layer_norm_weight: attention.kv_norm
      $attention.linear_kv_up_proj.weight: *kv_up
      $layer.mlp.router.expert_bias: experts.choice_bias
      $layer.mlp.shared_experts.linear_fc1.weight: {holds: shared.gate shared.up, split: 0}
      $layer.mlp.shared_experts.linear_fc2.weight: {holds: shared.down, split: 1}
    cases:
      - when: option['spec'] == 'local'
        keys:
          $attention.linear_q_down_proj.weight: {holds: attention.q_down, split: 0}
          $attention.q_layernorm.weight: attention.q_norm
          $attention.linear_kv_down_proj.weight: {holds: attention.kv_down, split: 0}
          $attention.kv_layernorm.weight: attention.kv_norm
          $layer.pre_mlp_layernorm.weight: mlp.norm
      - &pairs
        when: not has_adjacent_pairs
        refuse: the trainer's rotary pairs are adjacent rows, but the config has rope_interleave off
        refuse_as_source: true
  torchtitan:
    keys:
      $layer.attention.wq.weight: *q
      $layer.attention.wq_a.weight: attention.q_down
      $layer.attention.wq_b.weight: *q_up
      $layer.attention.wkv_a.weight: attention.kv_down
      $layer.attention.kv_norm.weight: attention.kv_norm
      $layer.attention.wkv_b.weight: *kv_up
      $expert_bias: experts.choice_bias
      $moe.shared_experts.w1.weight: {holds: shared.gate, split: 0}
      $moe.shared_experts.w3.weight: {holds: shared.up, split: 0}
      $moe.shared_experts.w2.weight: {holds: shared.down, split: 1}
    cases:
      - *pairs
      - when: option['names'] == 'fused'
        keys:
          $layer.attention.inner_attention.wkv_b.weight: *kv_up
          $moe.shared_experts.w13.weight: {holds: shared.gate shared.up, split: 0, stacked: true}

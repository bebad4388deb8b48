like: [pretrained]
model_class: Glm4ForCausalLM
proven: [hf, vllm, sglang]
config:
  head_dim: [size or null, 128]
  num_key_value_heads: [size or null, 2]
  attention_bias: [flag, true]
sizes: {qkv_bias: attention_bias}
tensors:
  layers.{i}.attention.out_norm: [dim]
  layers.{i}.mlp.out_norm: [dim]
layouts:
  hf:
    keys:
      $layer.mlp.gate_up_proj.weight: mlp.gate mlp.up
      $layer.post_self_attn_layernorm.weight: attention.out_norm
      $layer.post_mlp_layernorm.weight: mlp.out_norm
  sglang:
    stages: {head: last}
    cases:
      - {when: tied and pp > 1, refuse: SGLang's $family cannot have a tied head over several stages}

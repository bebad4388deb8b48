like: [pretrained, gated_shared_expert, transformers_backend]
model_class: Qwen2MoeForCausalLM
proven: [hf, vllm, sglang]
config:
  num_key_value_heads: [size or null, 16]
  qkv_bias: [flag, true]
sizes: {qkv_bias: qkv_bias}
layouts:
  vllm:
    names: {shared: $moe.experts._shared_experts._layer.shared_experts}
    keys:
      $moe.experts._shared_experts._layer.gate.weight: shared.scale
  sglang:
    cases:
      - {when: heads * head_dim != dim, refuse: SGLang's $family cannot have a head_dim of its own}

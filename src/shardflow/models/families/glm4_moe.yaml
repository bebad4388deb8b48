like: [pretrained, deepseek_experts]
model_class: Glm4MoeForCausalLM
proven: [hf, vllm, sglang]
config:
  num_key_value_heads: [size or null, 8]
  first_k_dense_replace: [count, 1]
  use_qk_norm: [flag, false]
sizes: {qkv_bias: attention_bias, qk_norm: use_qk_norm}
layouts:
  vllm:
    names: {router: $moe.gate}
    keys:
      $experts.e_score_correction_bias: experts.choice_bias

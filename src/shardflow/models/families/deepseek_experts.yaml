# DeepSeek's experts: dense layers first, a bias in the router, and a last layer that predicts further tokens.
like: [shared_expert]
config:
  n_routed_experts: size
  moe_intermediate_size: size
  n_shared_experts: [count, 1]
  num_nextn_predict_layers: [count, 1]
sizes:
  experts: n_routed_experts
  expert_ffn: moe_intermediate_size
  shared_ffn: (n_shared_experts or 0) * expert_ffn
  draft_layers: num_nextn_predict_layers
layer_sets:
  dense_layers: i < (first_k_dense_replace or 0)
tensors:
  layers.{i}.experts.choice_bias: {shape: [routes], when: i not in dense_layers}
layouts:
  hf:
    keys:
      $router.e_score_correction_bias: experts.choice_bias
    cases:
      - {when: draft_layers, drafts: [$model.layers.$layers.*]}
  vllm:
    tie: both  # vLLM ignores the tie, and loads a head of its own

# Qwen's way to say which layers have experts.
config:
  num_experts: [size or null, null]
  num_local_experts: [size or null, null]
  moe_intermediate_size: [size or null, null]
  decoder_sparse_step: [size, 1]
  mlp_only_layers: [numbers, null]
sizes:
  experts: num_experts or num_local_experts
  expert_ffn: moe_intermediate_size
layer_sets:
  dense_layers: (mlp_only_layers and i in mlp_only_layers) or (i + 1) % decoder_sparse_step
layouts:
  sglang:
    cases:
      - {when: dense_layers, refuse: SGLang's $family cannot have dense layers among the experts}

# Qwen's shared expert, whose output a gate of its own scales.
like: [qwen_experts, shared_expert]
config:
  shared_expert_intermediate_size: size
sizes: {shared_ffn: shared_expert_intermediate_size}
tensors:
  layers.{i}.shared.scale: {shape: [1, dim], when: i not in dense_layers}
layouts:
  hf:
    names: {shared: $moe.shared_expert}
    keys:
      $moe.shared_expert_gate.weight: shared.scale
  vllm:
    keys:
      $shared.expert_gate.weight: shared.scale

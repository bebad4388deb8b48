# An MLP that every token passes through, beside the experts that it is routed to.
tensors:
  layers.{i}.shared.gate: {shape: [shared_ffn, dim], when: &has shared_ffn and i not in dense_layers}
  layers.{i}.shared.up: {shape: [shared_ffn, dim], when: *has}
  layers.{i}.shared.down: {shape: [dim, shared_ffn], when: *has}
layouts:
  hf:
    names: {shared: $moe.shared_experts}
    keys:
      $shared.gate_proj.weight: {holds: shared.gate, split: 0}
      $shared.up_proj.weight: {holds: shared.up, split: 0}
      $shared.down_proj.weight: {holds: shared.down, split: 1}
  server:
    keys:
      $shared.gate_up_proj.weight: {holds: shared.gate shared.up, split: 0}
  vllm:
    names: {shared: $moe.experts._shared_experts._layer}
  sglang:
    # On a GPU it would otherwise become one more routed expert.
    flags: [--disable-shared-experts-fusion]

# Besides the tower's last block, some earlier ones have a merger too.
like: [pretrained, qwen3_attention, qwen3_tower]
model_class: Qwen3VLForConditionalGeneration
proven: [hf, vllm, sglang]
config:
  head_dim: [size, 128]
  num_key_value_heads: [size or null, 32]
  vision_config.deepstack_visual_indexes: [numbers, [8, 16, 24]]
sizes:
  early_mergers: len(vision_config['deepstack_visual_indexes'] or '')
tensors:
  early_merger.{i}.norm: {shape: [merged_dim], bias: true, count: early_mergers}
  early_merger.{i}.up: {shape: [merged_dim, merged_dim], bias: true, count: early_mergers}
  early_merger.{i}.down: {shape: [tower_out, merged_dim], bias: true, count: early_mergers}
layouts:
  hf:
    keys:
      $tower.deepstack_merger_list.{i}.norm.weight: early_merger.norm
      $tower.deepstack_merger_list.{i}.linear_fc1.weight: {holds: early_merger.up, split: 0}
      $tower.deepstack_merger_list.{i}.linear_fc2.weight: {holds: early_merger.down, split: 1}
  vllm:
    cases:
      - when: layers // pp < early_mergers
        refuse: vLLM's $family needs at least $early_mergers layers on its first stage

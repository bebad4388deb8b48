# The tower of Qwen3-VL and Qwen3.5.
like: [qwen_tower]
config:
  vision_config.num_position_embeddings: [size, 2304]
sizes:
  tower_bias: true
  positions: vision_config['num_position_embeddings']
tensors:
  tower.positions: [positions, tower_dim]
layouts:
  hf:
    names: {model: model.language_model, tower: model.visual}
    keys:
      $tower.pos_embed.weight: tower.positions
      $block.mlp.linear_fc1.weight: {holds: tower.mlp.up, split: 0}
      $block.mlp.linear_fc2.weight: {holds: tower.mlp.down, split: 1}
      $tower.merger.norm.weight: merger.norm
      $tower.merger.linear_fc1.weight: {holds: merger.up, split: 0}
      $tower.merger.linear_fc2.weight: {holds: merger.down, split: 1}
  sglang:
    keys:
      $tower.pos_embed.weight:
        {holds: tower.positions, split: 0, pad: {multiple: 64, per_rank: if uneven}, stage: first}

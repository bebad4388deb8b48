# What the towers of Qwen's vision-language models have in common. A merger joins neighbouring patches.
config:
  vision_config.depth: layers
  vision_config.hidden_size: size
  vision_config.num_heads: size
  vision_config.intermediate_size: size
  vision_config.out_hidden_size: size
  vision_config.patch_size: size
  vision_config.in_channels: [size, 3]
  vision_config.temporal_patch_size: [size, 2]
  vision_config.spatial_merge_size: [size, 2]
sizes:
  tower_layers: vision_config['depth']
  tower_dim: vision_config['hidden_size']
  tower_heads: vision_config['num_heads']
  tower_ffn: vision_config['intermediate_size']
  tower_out: vision_config['out_hidden_size']
  channels: vision_config['in_channels']
  frames: vision_config['temporal_patch_size']
  patch: vision_config['patch_size']
  merged_dim: tower_dim * vision_config['spatial_merge_size'] * vision_config['spatial_merge_size']
axes:
  tower_queries: {count: tower_heads, width: tower_dim // tower_heads, noun: heads of the tower}
tensors:
  tower.patches: {shape: [tower_dim, channels, frames, patch, patch], bias: tower_bias}
  tower.{i}.attention.norm: &norm {shape: [tower_dim], bias: tower_bias, count: tower_layers}
  tower.{i}.attention.q: &in {shape: [tower_queries, tower_dim], bias: true, count: tower_layers}
  tower.{i}.attention.k: *in
  tower.{i}.attention.v: *in
  tower.{i}.attention.out: {shape: [tower_dim, tower_queries], bias: true, count: tower_layers}
  tower.{i}.mlp.norm: *norm
  tower.{i}.mlp.up: {shape: [tower_ffn, tower_dim], bias: true, count: tower_layers}
  tower.{i}.mlp.down: {shape: [tower_dim, tower_ffn], bias: true, count: tower_layers}
  merger.norm: {shape: [tower_dim], bias: tower_bias}
  merger.up: {shape: [merged_dim, merged_dim], bias: true}
  merger.down: {shape: [tower_out, merged_dim], bias: true}
layouts:
  hf:
    names: {block: "$tower.blocks.{i}"}
    keys:
      $tower.patch_embed.proj.weight: tower.patches
      $block.norm1.weight: tower.attention.norm
      $block.attn.qkv.weight: &qkv {holds: tower.attention.q tower.attention.k tower.attention.v, split: 0}
      $block.attn.proj.weight: {holds: tower.attention.out, split: 1}
      $block.norm2.weight: tower.mlp.norm
  server:
    # The servers look for the tie in different places.
    config: {tie_word_embeddings: tied, text_config.tie_word_embeddings: tied}
    names: {tower: visual}
  vllm:
    names: {model: language_model.model, head: language_model.lm_head}
  sglang:
    names: {model: model}
    stages: {head: last, tower: every}
    keys:
      $block.attn.qkv_proj.weight: *qkv

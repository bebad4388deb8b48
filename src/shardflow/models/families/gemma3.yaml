# Gemma 3 with its SigLIP tower. The released configs leave out whatever is a default.
like: [gemma3_text]
model_class: Gemma3ForConditionalGeneration
proven: [hf, vllm, sglang]
config:
  num_hidden_layers: [layers, 26]
  hidden_size: [size, 2304]
  num_attention_heads: [size, 8]
  intermediate_size: [size, 9216]
  vocab_size: [size, 262208]
  vision_config.num_hidden_layers: [layers, 12]
  vision_config.hidden_size: [size, 768]
  vision_config.num_attention_heads: [size, 12]
  vision_config.intermediate_size: [size, 3072]
  vision_config.num_channels: [size, 3]
  vision_config.image_size: [size, 224]
  vision_config.patch_size: [size, 16]
sizes:
  tower_layers: vision_config['num_hidden_layers']
  tower_dim: vision_config['hidden_size']
  tower_heads: vision_config['num_attention_heads']
  tower_ffn: vision_config['intermediate_size']
  channels: vision_config['num_channels']
  patch: vision_config['patch_size']
  patches_across: vision_config['image_size'] // patch
axes:
  tower_queries: {count: tower_heads, width: tower_dim // tower_heads, noun: heads of the tower}
tensors:
  tower.patches: {shape: [tower_dim, channels, patch, patch], bias: true}
  tower.positions: [patches_across * patches_across, tower_dim]
  tower.{i}.attention.norm: &norm {shape: [tower_dim], bias: true, count: tower_layers}
  tower.{i}.attention.q: &in {shape: [tower_queries, tower_dim], bias: true, count: tower_layers}
  tower.{i}.attention.k: *in
  tower.{i}.attention.v: *in
  tower.{i}.attention.out: {shape: [tower_dim, tower_queries], bias: true, count: tower_layers}
  tower.{i}.mlp.norm: *norm
  tower.{i}.mlp.up: {shape: [tower_ffn, tower_dim], bias: true, count: tower_layers}
  tower.{i}.mlp.down: {shape: [tower_dim, tower_ffn], bias: true, count: tower_layers}
  tower.norm: {shape: [tower_dim], bias: true}
  projector.norm: [tower_dim]
  projector.out: [tower_dim, dim]
layouts:
  hf:
    names:
      model: [language_model.model, model.language_model]
      head: [language_model.lm_head, lm_head]
      tower: [vision_tower.vision_model, vision_tower, model.vision_tower.vision_model, model.vision_tower]
      projector: [multi_modal_projector, model.multi_modal_projector]
      block: $tower.encoder.layers.{i}
    keys:
      $tower.embeddings.patch_embedding.weight: tower.patches
      $tower.embeddings.position_embedding.weight: tower.positions
      $block.layer_norm1.weight: tower.attention.norm
      $block.self_attn.q_proj.weight: tower.attention.q
      $block.self_attn.k_proj.weight: tower.attention.k
      $block.self_attn.v_proj.weight: tower.attention.v
      $block.self_attn.out_proj.weight: {holds: tower.attention.out, split: 1}
      $block.layer_norm2.weight: tower.mlp.norm
      $block.mlp.fc1.weight: {holds: tower.mlp.up, split: 0}
      $block.mlp.fc2.weight: {holds: tower.mlp.down, split: 1}
      $tower.post_layernorm.weight: tower.norm
      $projector.mm_soft_emb_norm.weight: projector.norm
      $projector.mm_input_projection_weight: projector.out
  server:
    # The servers look for the tie in different places.
    config: {tie_word_embeddings: tied, text_config.tie_word_embeddings: tied}
    keys:
      $block.self_attn.qkv_proj.weight: {holds: tower.attention.q tower.attention.k tower.attention.v, split: 0}
  sglang:
    warn: SGLang's tower has QuickGELU built in, so what it makes of an image differs from what transformers does
    keys:
      $block.self_attn.proj.weight: {holds: tower.attention.out, split: 1}
      $tower.embeddings.position_embedding.weight:
        {holds: tower.positions, split: 0, pad: {multiple: 64, per_rank: if uneven}}

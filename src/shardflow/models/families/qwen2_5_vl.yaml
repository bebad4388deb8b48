like: [pretrained, qwen_tower]
model_class: Qwen2_5_VLForConditionalGeneration
proven: [hf, vllm, sglang]
config:
  num_key_value_heads: [size or null, 8]
sizes: {qkv_bias: true, tower_bias: false}
tensors:
  tower.{i}.mlp.gate: {shape: [tower_ffn, tower_dim], bias: true, count: tower_layers}
layouts:
  hf:
    names:
      model: [model, model.language_model]
      tower: [visual, model.visual]
    keys:
      $block.mlp.gate_proj.weight: tower.mlp.gate
      $block.mlp.up_proj.weight: tower.mlp.up
      $block.mlp.down_proj.weight: {holds: tower.mlp.down, split: 1}
      $tower.merger.ln_q.weight: merger.norm
      $tower.merger.mlp.0.weight: {holds: merger.up, split: 0}
      $tower.merger.mlp.2.weight: {holds: merger.down, split: 1}
  vllm:
    keys:
      $block.mlp.gate_up_proj.weight: {holds: tower.mlp.gate tower.mlp.up, split: 0}
  sglang:
    keys:
      $block.mlp.gate_up_proj.weight:
        {holds: tower.mlp.gate tower.mlp.up, split: 0, pad: &padding {multiple: 8, per_rank: never}}
      $block.mlp.down_proj.weight: {holds: tower.mlp.down, split: 1, pad: *padding}

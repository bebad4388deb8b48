# Megatron-Core's GPT model.
names:
  layer: decoder.layers.{i}
  attention: $layer.self_attention
tie: embedding
keys:
  embedding.word_embeddings.weight: {holds: embedding, split: 0, pad: &padding {multiple: 128, trained: true}}
  $attention.linear_qkv.weight: {holds: attention.q attention.k attention.v, split: 0, groups: kv_heads}
  $attention.linear_proj.weight: {holds: attention.out, split: 1}
  $layer.mlp.linear_fc1.weight: {holds: mlp.gate mlp.up, split: 0}
  $layer.mlp.linear_fc2.weight: {holds: mlp.down, split: 1}
  $attention.q_layernorm.weight: attention.q_norm
  $attention.k_layernorm.weight: attention.k_norm
  $attention.linear_qkv.layer_norm_weight: attention.norm
  $layer.mlp.linear_fc1.layer_norm_weight: mlp.norm
  decoder.final_layernorm.weight: norm
  output_layer.weight: {holds: head, split: 0, pad: *padding}
cases:
  - {when: pp > 1 and not chunked, tie: both}
  - when: chunked and not option['numbered']
    names: {layer: decoder.layers}
  - when: option['spec'] == 'local'
    keys:
      $layer.input_layernorm.weight: attention.norm
      $layer.pre_mlp_layernorm.weight: mlp.norm

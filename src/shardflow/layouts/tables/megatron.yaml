# Megatron-Core's GPT model. The names are those under Transformer Engine, which fuses most norms into the
# linear layer after them.
# The options `norms` and `numbered` are not the user's: megatron.py detects them in a source.
names:
  layer: decoder.layers.{i}
  attention: $layer.self_attention
  experts: $layer.mlp.experts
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
  $layer.mlp.linear_fc1.layer_norm_weight: {holds: mlp.norm, when: not experts or i in dense_layers}
  $layer.pre_mlp_layernorm.weight: {holds: mlp.norm, when: experts and i not in dense_layers}
  $layer.mlp.router.weight: experts.router
  $experts.local_experts.{e}.linear_fc1.weight: &fc1 {holds: experts.gate experts.up, split: 0, ep: true}
  $experts.local_experts.{e}.linear_fc2.weight: &fc2 {holds: experts.down, split: 1, ep: true}
  decoder.final_layernorm.weight: norm
  output_layer.weight: {holds: head, split: 0, pad: *padding}
cases:
  - {when: pp > 1, tie: both}
  - when: option['experts'] == 'grouped'
    keys:
      $experts.linear_fc1.weight{e}: *fc1
      $experts.linear_fc2.weight{e}: *fc2
  - when: chunked
    keys:
      $experts.experts.linear_fc1.weight: *fc1
      $experts.experts.linear_fc2.weight: *fc2
  # torch_dist stacks the layers only where they are all alike.
  - when: chunked and not (option['numbered'] or dense_layers)
    names: {layer: decoder.layers}
  - when: option['norms'] == 'apart' or (option['spec'] == 'local' and not chunked)
    keys:
      $layer.input_layernorm.weight: attention.norm
      $layer.pre_mlp_layernorm.weight: mlp.norm
  # In torch_dist the local spec gives all of them the fused names.
  - when: option['norms'] == 'fused' or (option['spec'] == 'local' and chunked)
    keys:
      $layer.mlp.linear_fc1.layer_norm_weight: mlp.norm

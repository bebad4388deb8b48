# Cosmos's pytorch backend.
names:
  layer: model.layers.{i}
biases: false
keys:
  model.tok_embeddings.weight: {holds: embedding, split: 0}
  model.norm.weight: norm
  model.output.weight: {holds: head, split: 0}
  $layer.ffn_norm.weight: mlp.norm
  $layer.feed_forward.w1.weight: {holds: mlp.gate, split: 0}
  $layer.feed_forward.w3.weight: {holds: mlp.up, split: 0}
  $layer.feed_forward.w2.weight: {holds: mlp.down, split: 1}
  $layer.attention_norm.weight: attention.norm
  $layer.attention.wq.weight: {holds: attention.q, split: 0}
  $layer.attention.wk.weight: {holds: attention.k, split: 0}
  $layer.attention.wv.weight: {holds: attention.v, split: 0}
  $layer.attention.wo.weight: {holds: attention.out, split: 1}
  $layer.attention.q_norm.weight: attention.q_norm
  $layer.attention.k_norm.weight: attention.k_norm
  $layer.cross_attention_norm.weight: cross.norm
  $layer.cross_attention.wq.weight: {holds: cross.q, split: 0}
  $layer.cross_attention.wk.weight: {holds: cross.k, split: 0}
  $layer.cross_attention.wv.weight: {holds: cross.v, split: 0}
  $layer.cross_attention.wo.weight: {holds: cross.out, split: 1}
  $layer.cross_attention.q_norm.weight: cross.q_norm
  $layer.cross_attention.k_norm.weight: cross.k_norm
cases:
  - when: rope == 'v1'
    keys:
      $layer.attention.wq.weight: {holds: attention.q, split: 0, rotary: &pairs {head: head_dim}}
      $layer.attention.wk.weight: {holds: attention.k, split: 0, rotary: *pairs}
      $layer.cross_attention.wq.weight: {holds: cross.q, split: 0, rotary: *pairs}
      $layer.cross_attention.wk.weight: {holds: cross.k, split: 0, rotary: *pairs}
  - when: rope == 'v1' and qk_norm_order == 'reorder'
    keys:
      $layer.attention.q_norm.weight: {holds: attention.q_norm, rotary: *pairs}
      $layer.attention.k_norm.weight: {holds: attention.k_norm, rotary: *pairs}
      $layer.cross_attention.q_norm.weight: {holds: cross.q_norm, rotary: *pairs}
      $layer.cross_attention.k_norm.weight: {holds: cross.k_norm, rotary: *pairs}

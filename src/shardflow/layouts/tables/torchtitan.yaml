# torchtitan 0.3. Up to 0.2 its names are `older`, and from 0.4 `fused`.
names:
  layer: layers.{i}
  qkv: $layer.attention.qkv_linear
  head: lm_head
biases: false
keys:
  tok_embeddings.weight: {holds: embedding, split: 0}
  $qkv.wq.weight: {holds: attention.q, split: 0}
  $qkv.wk.weight: {holds: attention.k, split: 0}
  $qkv.wv.weight: {holds: attention.v, split: 0}
  $layer.feed_forward.w1.weight: {holds: mlp.gate, split: 0}
  $layer.feed_forward.w3.weight: {holds: mlp.up, split: 0}
  $layer.attention_norm.weight: attention.norm
  $layer.attention.wo.weight: {holds: attention.out, split: 1}
  $layer.ffn_norm.weight: mlp.norm
  $layer.feed_forward.w2.weight: {holds: mlp.down, split: 1}
  $layer.attention.q_norm.weight: attention.q_norm
  $layer.attention.k_norm.weight: attention.k_norm
  norm.weight: norm
  $head.weight: {holds: head, split: 0}
cases:
  # Chunks may be uneven, so there the vocabulary need not divide.
  - when: chunked
    keys:
      tok_embeddings.weight: {holds: embedding, split: 0, pad: {}}
      $head.weight: {holds: head, split: 0, pad: {}}
  - when: option['names'] == 'older'
    names: {qkv: $layer.attention, head: output}
  - when: option['names'] == 'fused'
    keys:
      $qkv.wqkv.weight: {holds: attention.q attention.k attention.v, split: 0, groups: kv_heads}
      $layer.feed_forward.w13.weight: {holds: mlp.gate mlp.up, split: 0, stacked: true}

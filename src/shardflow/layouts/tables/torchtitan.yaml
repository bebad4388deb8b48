# torchtitan 0.3. Up to 0.2 its names are `older`, and from 0.4 `fused`.
names:
  layer: layers.{i}
  qkv: $layer.attention.qkv_linear
  head: lm_head
  moe: $layer.moe
  experts: $moe.routed_experts.inner_experts
  expert_bias: $moe.expert_bias_E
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
  $moe.router.gate.weight: experts.router
  $experts.w1_EFD: {holds: experts.gate, split: 0}
  $experts.w3_EFD: {holds: experts.up, split: 0}
  $experts.w2_EDF: {holds: experts.down, split: 1}
  norm.weight: norm
  $head.weight: {holds: head, split: 0}
cases:
  # Chunks may be uneven, so there the vocabulary need not divide.
  - when: chunked
    keys:
      tok_embeddings.weight: {holds: embedding, split: 0, pad: {}}
      $head.weight: {holds: head, split: 0, pad: {}}
  - when: option['names'] == 'older'
    names: {qkv: $layer.attention, head: output, experts: $moe.experts, expert_bias: $moe.expert_bias}
    keys:
      $experts.w1: {holds: experts.gate, split: 0}
      $experts.w3: {holds: experts.up, split: 0}
      $experts.w2: {holds: experts.down, split: 1}
  - when: option['names'] == 'fused'
    names: {moe: $layer.feed_forward, experts: $moe.routed_experts}
    keys:
      $qkv.wqkv.weight: {holds: attention.q attention.k attention.v, split: 0, groups: kv_heads}
      $layer.feed_forward.w13.weight: {holds: mlp.gate mlp.up, split: 0, stacked: true}
      $experts.w13.weight: {holds: experts.gate experts.up, split: 0, stacked: true}
      $experts.w2.weight: {holds: experts.down, split: 1}
  # Up to 0.3 every router has a bias for balancing the load. In a family without one, it must be zero.
  - when: option['names'] != 'fused'
    buffers:
      $expert_bias: {value: 0.0, length: experts, beside: experts.router, meaning: a bias of zero}

# A layout for your own inference code: short names, fused QKV and MLP, and experts that --ep deals out.
# It holds any built-in family whose tensors all have a key here, such as Llama, Qwen3 and Qwen3-MoE.
names:
  block: blocks.{i}
tie: embedding
keys:
  tokens.weight: {holds: embedding, split: 0, pad: {multiple: 16}}
  $block.attention_norm.weight: attention.norm
  $block.qkv.weight: {holds: attention.q attention.k attention.v, split: 0, repeat: true}
  $block.q_norm.weight: attention.q_norm
  $block.k_norm.weight: attention.k_norm
  $block.out.weight: {holds: attention.out, split: 1}
  $block.mlp_norm.weight: mlp.norm
  $block.gate_up.weight: {holds: mlp.gate mlp.up, split: 0}
  $block.down.weight: {holds: mlp.down, split: 1}
  $block.router.weight: experts.router
  $block.experts.gate_up: {holds: experts.gate experts.up, split: 0, ep: true}
  $block.experts.down: {holds: experts.down, split: 1, ep: true}
  norm.weight: norm
  head.weight: {holds: head, split: 0, pad: {multiple: 16}}
cases:
  - {when: pp > 1, tie: both}

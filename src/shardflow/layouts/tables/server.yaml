# What vLLM and SGLang have in common. Whatever they do not fuse keeps transformers' name.
like: hf
names: {experts: $moe.experts}
keys:
  $attention.qkv_proj.weight: {holds: attention.q attention.k attention.v, split: 0, repeat: true}
  $layer.mlp.gate_up_proj.weight: {holds: mlp.gate mlp.up, split: 0}
  $experts.w13_weight: {holds: experts.gate experts.up, split: 0, ep: true}
  $experts.w2_weight: {holds: experts.down, split: 1, ep: true}

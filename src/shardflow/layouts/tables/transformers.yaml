# What a rank holds under transformers' own plan. Families that are not proven here get a derived table.
like: hf
names: {moe: $layer.mlp}
keys:
  $model.embed_tokens.weight: {holds: embedding, split: 0, uneven: true}
  $layer.mlp.gate_proj.weight: {holds: mlp.gate, split: 0, uneven: true}
  $layer.mlp.up_proj.weight: {holds: mlp.up, split: 0, uneven: true}
  $layer.mlp.down_proj.weight: {holds: mlp.down, split: 1, uneven: true}
  $moe.experts.gate_up_proj: {holds: experts.gate experts.up, ep: true}
  $moe.experts.down_proj: {holds: experts.down, ep: true}
  $head.weight: {holds: head, split: 0, uneven: true}

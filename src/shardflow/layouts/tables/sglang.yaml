# SGLang's `sharded_state`.
like: server
stages: {head: every}
tie: head
keys:
  $model.embed_tokens.weight: {holds: embedding, split: 0, pad: &padding {multiple: 64, per_rank: if uneven}}
  $head.weight: {holds: head, split: 0, pad: *padding}
  $layer.mlp.gate_up_proj.weight: {holds: mlp.gate mlp.up, split: 0, bias: false}
  $layer.mlp.down_proj.weight: {holds: mlp.down, split: 1, bias: false}
cases:
  - {when: pp > 1 or experts, tie: both}
  - {when: experts, flags: [--moe-runner-backend triton]}
  - {when: ep > 1, flags: [--ep-size $ep]}

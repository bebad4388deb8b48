# vLLM's `sharded_state`. Of two names for one parameter, it stores the one that is first in the alphabet.
like: server
names:
  experts: $moe.experts.routed_experts
  router: $moe.experts.gate
  scales: $attention.attn
tie: head
keys:
  $model.embed_tokens.weight: {holds: embedding, split: 0, pad: &padding {multiple: 64, per_rank: never}}
  $head.weight: {holds: head, split: 0, pad: *padding}
cases:
  - {when: pp > 1, tie: both}
  - when: option['scales'] != 'no'
    buffers:
      $scales._q_scale: &scale {value: 1.0, meaning: a scale of 1.0, beside: attention.out}
      $scales._k_scale: *scale
      $scales._v_scale: *scale
      $scales._prob_scale: *scale
  - {when: experts, flags: [--moe-backend triton]}
  - {when: ep > 1, flags: [--enable-expert-parallel]}

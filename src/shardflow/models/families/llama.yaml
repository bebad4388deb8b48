like: [pretrained]
proven: [hf, transformers, vllm, sglang, meta, torchtitan, megatron]
sizes:
  qkv_bias: attention_bias
  out_bias: attention_bias
  mlp_bias: mlp_bias
layouts:
  sglang:
    cases:
      - {when: tied and pp > 1, refuse: SGLang's $family cannot have a tied head over several stages}
  torchtitan:
    keys:
      $qkv.wq.weight: {holds: attention.q, split: 0, rotary: {head: head_dim}}
      $qkv.wk.weight: {holds: attention.k, split: 0, rotary: {head: head_dim}}
    cases:
      - when: option['names'] == 'fused'
        keys:
          $qkv.wqkv.weight:
            holds: attention.q attention.k attention.v
            split: 0
            groups: kv_heads
            rotary: {head: head_dim, parts: 2}

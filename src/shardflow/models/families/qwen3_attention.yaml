# Attention with a norm on each head's queries and keys.
sizes: {qk_norm: true, qkv_bias: attention_bias, out_bias: attention_bias}
layouts:
  vllm:
    keys:
      $attention.o_proj.weight: {holds: attention.out, split: 1, bias: false}

# What Gemma 2 and 3 have in common: a norm after each block, as well as before it.
like: [pretrained]
config:
  head_dim: [size, 256]
  num_key_value_heads: [size, 4]
  tie_word_embeddings: [flag, true]
sizes: {qkv_bias: attention_bias, out_bias: attention_bias}
tensors:
  layers.{i}.attention.out_norm: [dim]
  layers.{i}.mlp.out_norm: [dim]
layouts:
  hf:
    keys:
      $layer.post_attention_layernorm.weight: attention.out_norm
      $layer.pre_feedforward_layernorm.weight: mlp.norm
      $layer.post_feedforward_layernorm.weight: mlp.out_norm
  sglang:
    cases:
      - {when: not tied, refuse: "SGLang's $family scores with the embedding, so it cannot have a head of its own"}
      - {when: pp > 1, refuse: SGLang's $family has no pipeline stages}

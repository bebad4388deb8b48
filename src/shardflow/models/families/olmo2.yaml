# Its norms come after each block, and those of the queries and keys span all heads.
like: [pretrained, transformers_backend]
model_class: Olmo2ForCausalLM
proven: [hf, vllm, sglang]
sizes: {qkv_bias: attention_bias, out_bias: attention_bias}
tensors:
  layers.{i}.attention.norm: null
  layers.{i}.mlp.norm: null
  layers.{i}.attention.q_norm: [heads * head_dim]
  layers.{i}.attention.k_norm: [kv_heads * head_dim]
  layers.{i}.attention.out_norm: [dim]
  layers.{i}.mlp.out_norm: [dim]
layouts:
  hf:
    keys:
      $layer.post_attention_layernorm.weight: attention.out_norm
      $layer.post_feedforward_layernorm.weight: mlp.out_norm
  server:
    # KV heads cannot repeat, because one norm spans them all.
    keys:
      $attention.qkv_proj.weight: {holds: attention.q attention.k attention.v, split: 0}
  sglang:
    cases:
      - {when: pp > 1, refuse: SGLang's $family has no pipeline stages}
      - {when: heads * head_dim != dim, refuse: SGLang's $family cannot have a head_dim of its own}

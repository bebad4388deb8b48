like: [gemma]
model_class: Gemma3ForCausalLM
proven: [hf, vllm, sglang]
sizes: {qk_norm: true}
layouts:
  sglang:
    keys:
      $model.embed_tokens.weight: embedding
      $head.weight: head

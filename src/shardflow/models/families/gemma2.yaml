like: [gemma]
model_class: Gemma2ForCausalLM
proven: [hf, vllm, sglang]
layouts:
  vllm: {tie: embedding}
  sglang:
    tie: embedding
    buffers:
      $model.normalizer: {value: sqrt(dim), beside: embedding, meaning: the embedding's scale, is_read: false}

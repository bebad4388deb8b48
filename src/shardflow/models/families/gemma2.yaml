like: [gemma]
model_class: Gemma2ForCausalLM
proven: [hf, vllm, sglang]
layouts:
  vllm:
    tie: embedding
    stages: {embedding: every, norm: every}
    cases:
      - {when: not tied, refuse: vLLM's $family cannot have a head of its own}
  sglang:
    tie: embedding
    config: {hidden_act: "'gelu_pytorch_tanh'"}
    buffers:
      $model.normalizer: {value: sqrt(dim), beside: embedding, meaning: the embedding's scale, is_read: false}

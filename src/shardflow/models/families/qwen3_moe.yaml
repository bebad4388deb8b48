like: [pretrained, qwen3_attention, qwen_experts]
proven: [hf, transformers, vllm, sglang, torchtitan, megatron]
layouts:
  torchtitan:
    cases:
      - {when: dense_layers, refuse: torchtitan's $family cannot have dense layers among the experts}

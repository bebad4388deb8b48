like: [pretrained, qwen3_attention]
proven: [hf, transformers, vllm, sglang, torchtitan, megatron]
sizes: {head_dim: head_dim or 128}
layouts:
  sglang:
    stages: {head: last}

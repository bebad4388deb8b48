like: [pretrained]
proven: [hf, transformers, vllm, sglang, megatron]
sizes: {qkv_bias: true}
layouts:
  sglang:
    stages: {head: last}

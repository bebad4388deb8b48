like: [pretrained]
proven: [hf, transformers, vllm, sglang, megatron]
sizes: {qkv_bias: true}
layouts:
  sglang:
    names: {head_stage: last}

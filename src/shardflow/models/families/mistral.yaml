like: [llama]
proven: [hf, transformers, vllm, sglang, meta, megatron]
sizes: {qkv_bias: false, out_bias: false, mlp_bias: false}

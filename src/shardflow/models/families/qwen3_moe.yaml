like: [pretrained, qwen3_attention, qwen_experts]
proven: [hf, transformers, vllm, sglang]

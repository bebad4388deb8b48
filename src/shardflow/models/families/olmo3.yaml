like: [olmo2]
model_class: Olmo3ForCausalLM
proven: [hf, vllm, sglang]

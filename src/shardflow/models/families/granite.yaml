like: [pretrained]
model_class: GraniteForCausalLM
proven: [hf, vllm, sglang]
sizes: {qkv_bias: attention_bias, out_bias: attention_bias, mlp_bias: mlp_bias}
layouts:
  sglang:
    biases: false
    cases:
      - {when: pp > 1, refuse: SGLang's $family has no pipeline stages}

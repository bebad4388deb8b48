like: [qwen3_5, gated_shared_expert]
model_class: Qwen3_5MoeForConditionalGeneration
proven: [hf, vllm, sglang]
config:
  intermediate_size: null
  num_key_value_heads: [size or null, 2]
sizes: {ffn: 0}
layer_sets: {dense_layers: false}

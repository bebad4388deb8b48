like: [pretrained, transformers_backend]
model_class: SmolLM3ForCausalLM
proven: [hf, vllm, sglang]
config:
  num_key_value_heads: [size or null, 4]
  tie_word_embeddings: [flag, true]
sizes: {qkv_bias: attention_bias, out_bias: attention_bias, mlp_bias: mlp_bias}
layouts:
  sglang:
    # SGLang runs transformers' code for it, and fuses nothing.
    config: {auto_map: null}
    stages: {head: last}
    keys:
      $attention.q_proj.weight: {holds: attention.q, split: 0}
      $attention.k_proj.weight: {holds: attention.k, split: 0}
      $attention.v_proj.weight: {holds: attention.v, split: 0}
      $layer.mlp.gate_proj.weight: {holds: mlp.gate, split: 0}
      $layer.mlp.up_proj.weight: {holds: mlp.up, split: 0}
      $layer.mlp.down_proj.weight: {holds: mlp.down, split: 1}

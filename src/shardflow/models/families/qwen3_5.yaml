like: [pretrained, gated_delta_net, qwen3_tower]
model_class: Qwen3_5ForConditionalGeneration
proven: [hf, vllm, sglang]
config:
  num_key_value_heads: [size or null, 4]
layouts:
  hf:
    # Some versions of transformers save it with the longer prefixes.
    names:
      model: [model.language_model, model.language_model.language_model.language_model]
      tower: [model.visual, model.language_model.visual]
    keys:
      $linear.in_proj_qkv.weight: linear.q linear.k linear.v
      $linear.in_proj_z.weight: linear.z
      $linear.in_proj_b.weight: linear.b
      $linear.in_proj_a.weight: linear.a
  server:
    keys:
      $linear.in_proj_qkvz.weight: {holds: linear.q linear.k linear.v linear.z, split: 0}
      $linear.in_proj_ba.weight: {holds: linear.b linear.a, split: 0}
  sglang:
    cases:
      - {when: pp == 1, tie: head}
      # SGLang goes by this, which transformers drops from a config that it saves.
      - {when: full_layers, config: {text_config.full_attention_interval: min(full_layers) + 1}}

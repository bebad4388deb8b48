like: [pretrained, gated_delta_net, gated_shared_expert]
model_class: Qwen3NextForCausalLM
proven: [hf, vllm, sglang]
config:
  num_key_value_heads: [size or null, 2]
layouts:
  hf:
    keys:
      $linear.in_proj_qkvz.weight: {holds: linear.q linear.k linear.v linear.z, split: 0, groups: key_heads}
      $linear.in_proj_ba.weight: {holds: linear.b linear.a, split: 0, groups: key_heads}
  vllm:
    tie: both  # vLLM ignores the tie, and loads a head of its own
  sglang:
    cases:
      - {when: pp > 1, refuse: SGLang's $family has no pipeline stages}
      # SGLang goes by this, which transformers drops from a config that it saves.
      - {when: full_layers, config: {full_attention_interval: min(full_layers) + 1}}

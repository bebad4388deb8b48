like: [pretrained, transformers_backend]
model_class: Phi3ForCausalLM
proven: [hf, vllm, sglang]
layouts:
  hf:
    keys:
      $attention.qkv_proj.weight: attention.q attention.k attention.v
      $layer.mlp.gate_up_proj.weight: mlp.gate mlp.up
  server:
    cases:
      - when: tp > 1
        doubt: >-
          vLLM 0.35 and SGLang cut Phi-3's gate_up_proj differently, under one name and shape, and an older vLLM
          cuts it as SGLang does. Say which it is with --source-layout
  vllm:
    # transformers' plan cuts straight through the two halves.
    keys:
      $layer.mlp.gate_up_proj.weight: {holds: mlp.gate mlp.up, split: 0, groups: 1}
    cases:
      - when: tp > 1
        warn: >-
          these files are for a vLLM that runs Phi-3 on its Transformers backend, as 0.35 does. One with a Phi-3 of
          its own would load them without an error, and give garbage
  sglang:
    cases:
      - {when: tied and pp > 1, refuse: SGLang's $family cannot have a tied head over several stages}

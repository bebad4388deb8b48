like: [pretrained]
proven: [hf, transformers, vllm, sglang, megatron]
config:
  num_local_experts: [size or null, null]
  num_experts: [size or null, null]
sizes:
  experts: num_experts or num_local_experts
  expert_ffn: intermediate_size
layouts:
  hf:
    cases:
      - when: (option['experts'] or 'separate') == 'separate'
        names: {moe: $layer.block_sparse_moe}
        keys:
          $moe.experts.{e}.w1.weight: {holds: experts.gate, split: 0}
          $moe.experts.{e}.w3.weight: {holds: experts.up, split: 0}
          $moe.experts.{e}.w2.weight: {holds: experts.down, split: 1}
  vllm:
    names: {router: $moe.gate}
    stages: {embedding: every, norm: every, head: every}
    cases:
      # Every stage has the head, which then stands for the embedding.
      - {when: tied, keys: {$model.embed_tokens.weight: null}}

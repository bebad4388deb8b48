# transformers' names on a disk.
names:
  model: model
  head: lm_head
  layer: $model.layers.{i}
  attention: $layer.self_attn
  moe: $layer.mlp
  router: $moe.gate
tie: embedding
keys:
  $model.embed_tokens.weight: {holds: embedding, split: 0, pad: {}}
  $layer.input_layernorm.weight: attention.norm
  $attention.q_norm.weight: attention.q_norm
  $attention.k_norm.weight: attention.k_norm
  $layer.post_attention_layernorm.weight: mlp.norm
  $attention.q_proj.weight: {holds: attention.q, split: 0}
  $attention.k_proj.weight: {holds: attention.k, split: 0}
  $attention.v_proj.weight: {holds: attention.v, split: 0}
  $attention.o_proj.weight: {holds: attention.out, split: 1}
  $layer.mlp.gate_proj.weight: {holds: mlp.gate, split: 0}
  $layer.mlp.up_proj.weight: {holds: mlp.up, split: 0}
  $layer.mlp.down_proj.weight: {holds: mlp.down, split: 1}
  $router.weight: experts.router
  $moe.experts.{e}.gate_proj.weight: {holds: experts.gate, split: 0}
  $moe.experts.{e}.up_proj.weight: {holds: experts.up, split: 0}
  $moe.experts.{e}.down_proj.weight: {holds: experts.down, split: 1}
  $model.norm.weight: norm
  $head.weight: {holds: head, split: 0, pad: {}}
cases:
  - {when: chunked, tie: both}
  - when: option['experts'] == 'stacked'
    keys:
      $moe.experts.gate_up_proj: {holds: experts.gate experts.up, split: 0}
      $moe.experts.down_proj: {holds: experts.down, split: 1}
  - when: option['experts'] == 'projs'
    keys:
      $moe.experts.gate_projs: {holds: experts.gate, split: 0}
      $moe.experts.up_projs: {holds: experts.up, split: 0}
      $moe.experts.down_projs: {holds: experts.down, split: 1}
  - when: option['experts'] == 'deepep'
    keys:
      $moe.experts.gate_and_up_projs: {holds: experts.gate experts.up, split: 0, transposed: true}
      $moe.experts.down_projs: {holds: experts.down, split: 1, transposed: true}

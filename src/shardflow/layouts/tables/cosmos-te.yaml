# Cosmos's transformer_engine backend, whose rotary rows are always half-split.
like: cosmos
keys:
  $layer.self_attention.layernorm_qkv.layer_norm_weight: attention.norm
  $layer.self_attention.layernorm_qkv.query_weight: {holds: attention.q, split: 0}
  $layer.self_attention.layernorm_qkv.key_weight: {holds: attention.k, split: 0}
  $layer.self_attention.layernorm_qkv.value_weight: {holds: attention.v, split: 0}
  $layer.self_attention.proj.weight: {holds: attention.out, split: 1}
  $layer.self_attention.q_norm.weight: attention.q_norm
  $layer.self_attention.k_norm.weight: attention.k_norm
  $layer.inter_attention.layernorm_query.layer_norm_weight: cross.norm
  $layer.inter_attention.layernorm_query.query_weight: {holds: cross.q, split: 0}
  $layer.inter_attention.key_value.key_weight: {holds: cross.k, split: 0}
  $layer.inter_attention.key_value.value_weight: {holds: cross.v, split: 0}
  $layer.inter_attention.proj.weight: {holds: cross.out, split: 1}
  $layer.inter_attention.q_norm.weight: cross.q_norm
  $layer.inter_attention.k_norm.weight: cross.k_norm
  $layer.layernorm_mlp.layer_norm_weight: mlp.norm
  $layer.layernorm_mlp.fc1_weight: {holds: mlp.gate mlp.up, split: 0}
  $layer.layernorm_mlp.fc2_weight: {holds: mlp.down, split: 1}

# Most layers have linear attention. In the others each head's queries are followed by a gate for its output.
config:
  head_dim: [size, 256]
  layer_types: [texts, null]
  full_attention_interval: [size, 4]
  linear_num_key_heads: [size, 16]
  linear_key_head_dim: [size, 128]
  linear_num_value_heads: [size, 32]
  linear_value_head_dim: [size, 128]
  linear_conv_kernel_dim: [size, 4]
sizes:
  qk_norm: true
  key_heads: linear_num_key_heads
  key_dim: linear_key_head_dim
  value_heads: linear_num_value_heads
  value_dim: linear_value_head_dim
  kernel: linear_conv_kernel_dim
layer_sets:
  linear_layers: layer_types[i] == 'linear_attention' if layer_types else (i + 1) % full_attention_interval
  full_layers: i not in linear_layers
  full_at_intervals: full_layers and (i + 1) % (min(full_layers) + 1) == 0
axes:
  gated_queries: {count: heads, width: 2 * head_dim}
  linear_keys: {count: key_heads, width: key_dim, noun: key heads of linear attention}
  linear_values: {count: value_heads, width: value_dim, noun: &values value heads of linear attention}
  linear_heads: {count: value_heads, noun: *values}
tensors:
  layers.{i}.attention.q: {shape: [gated_queries, dim], when: &full i not in linear_layers}
  layers.{i}.attention.k: {shape: [keys, dim], when: *full}
  layers.{i}.attention.v: {shape: [keys, dim], when: *full}
  layers.{i}.attention.out: {shape: [dim, queries], when: *full}
  layers.{i}.attention.q_norm: {shape: [head_dim], when: *full}
  layers.{i}.attention.k_norm: {shape: [head_dim], when: *full}
  layers.{i}.linear.q: {shape: [linear_keys, dim], when: &linear i in linear_layers}
  layers.{i}.linear.k: {shape: [linear_keys, dim], when: *linear}
  layers.{i}.linear.v: {shape: [linear_values, dim], when: *linear}
  layers.{i}.linear.z: {shape: [linear_values, dim], when: *linear}
  layers.{i}.linear.b: {shape: [linear_heads, dim], when: *linear}
  layers.{i}.linear.a: {shape: [linear_heads, dim], when: *linear}
  layers.{i}.linear.q_conv: {shape: [linear_keys, 1, kernel], when: *linear}
  layers.{i}.linear.k_conv: {shape: [linear_keys, 1, kernel], when: *linear}
  layers.{i}.linear.v_conv: {shape: [linear_values, 1, kernel], when: *linear}
  layers.{i}.linear.decay: {shape: [linear_heads], when: *linear}
  layers.{i}.linear.step: {shape: [linear_heads], when: *linear}
  layers.{i}.linear.norm: {shape: [value_dim], when: *linear}
  layers.{i}.linear.out: {shape: [dim, linear_values], when: *linear}
layouts:
  hf:
    names: {linear: $layer.linear_attn}
    drafts: [mtp.*]
    keys:
      $linear.conv1d.weight: {holds: linear.q_conv linear.k_conv linear.v_conv, split: 0}
      $linear.A_log: {holds: linear.decay, split: 0}
      $linear.dt_bias: &step {holds: linear.step, split: 0}
      $linear.norm.weight: linear.norm
      $linear.out_proj.weight: {holds: linear.out, split: 1}
  sglang:
    names: {attention: $layer}
    # That kernel reads a copy of each norm, which this loader leaves stale.
    flags: [--enforce-disable-flashinfer-allreduce-fusion]
    keys:
      $linear.attn.dt_bias: *step
    cases:
      - when: not full_layers or full_layers != full_at_intervals
        refuse: SGLang's $family can have full attention only in every so many layers

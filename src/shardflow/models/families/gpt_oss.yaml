# Unquantised. The rows of an expert's gate and up alternate, so the two are one tensor here.
like: [pretrained]
model_class: GptOssForCausalLM
proven: [hf, vllm, sglang, torchtitan]
config:
  head_dim: [size or null, 64]
  num_key_value_heads: [size or null, 8]
  attention_bias: [flag, true]
  num_local_experts: size
  rms_norm_eps: [number, 1.0e-5]
  swiglu_limit: [number, 7.0]
  swiglu_alpha: [number, 1.702]
sizes:
  qkv_bias: attention_bias
  out_bias: attention_bias
  experts: num_local_experts
  expert_ffn: intermediate_size
  has_usual_constants: rms_norm_eps == 1e-5 and swiglu_limit == 7 and swiglu_alpha == 1.702
axes:
  sinks: {count: heads}
  pairs: {count: expert_ffn, width: 2, noun: rows of gate and up}
tensors:
  layers.{i}.attention.sinks: [sinks]
  layers.{i}.experts.router: {shape: [routes, dim], bias: true}
  layers.{i}.experts.{e}.gate: null
  layers.{i}.experts.{e}.up: null
  layers.{i}.experts.{e}.gate_up: {shape: [pairs, dim], bias: true}
  layers.{i}.experts.{e}.down: {shape: [dim, expert_ffn], bias: true}
layouts:
  hf:
    names: {router: $moe.router}
    keys:
      $attention.sinks: &sinks {holds: attention.sinks, split: 0}
      $moe.experts.gate_up_proj: {holds: experts.gate_up, transposed: true}
      $moe.experts.gate_up_proj_bias: experts.gate_up.bias
      $moe.experts.down_proj: {holds: experts.down, transposed: true}
      $moe.experts.down_proj_bias: experts.down.bias
  server:
    keys:
      $experts.w13_weight: {holds: experts.gate_up, split: 0, ep: true}
      $experts.w13$bias: {holds: experts.gate_up.bias, split: 0, ep: true}
      # It is added before the ranks' sum, so only the first has it, and the others hold zeros.
      $experts.w2$bias: {holds: experts.down.bias, split: 0, pad: {multiple: dim}, ep: true}
  vllm:
    names: {attention: $layer.attn, router: $moe.router, bias: _bias}
    keys:
      $model.embedding.weight: {holds: embedding, split: 0, pad: {multiple: 64, per_rank: never}}
      $attention.qkv_proj.weight: {holds: attention.q attention.k attention.v, split: 0}
    tie: both  # vLLM ignores the tie, and loads a head of its own
    cases:
      - {when: not qkv_bias, refuse: vLLM's $family cannot do without the attention's biases}
      - when: not has_usual_constants
        refuse: vLLM's $family has an rms_norm_eps of 1e-5, a swiglu_limit of 7 and a swiglu_alpha of 1.702 built in
  sglang:
    names: {bias: _weight_bias}
  torchtitan:
    biases: true
    keys:
      $layer.attention.sinks: *sinks
      $experts.mlp1_weight_EGD: &in {holds: experts.gate_up, split: 0}
      $experts.mlp1_bias_EG: &in_bias {holds: experts.gate_up.bias, split: 0}
      $experts.mlp2_weight_EDF: &out {holds: experts.down, split: 1}
      $experts.mlp2_bias_ED: experts.down.bias
    cases:
      - when: option['names'] == 'older'
        keys:
          $experts.mlp1_weight: *in
          $experts.mlp1_bias: *in_bias
          $experts.mlp2_weight: *out
          $experts.mlp2_bias: experts.down.bias
      - when: option['names'] == 'fused'
        refuse: torchtitan 0.4 has the gate and up of gpt-oss apart, which no table can state. Use 0.3's names
        refuse_as_source: true

"""Plain torch in place of the kernels that vLLM's wheel has only for GPUs.

Each computes one whole sequence, with no cache, from the weights that vLLM's layer holds.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.quantization import fp8
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import _resolve_layer_name


def replace():
    # This check of the engine's settings demands Triton.
    CpuPlatform.check_and_update_config = do_nothing
    # The loader calls this, and it raises where there is no accelerator.
    torch.accelerator.empty_cache = do_nothing
    # On a CPU, linear layers and convolutions would repack their weights, in ways that vary by processor.
    layer_utils.dispatch_cpu_unquantized_gemm = use_plain_linear
    # This activation looks up its compiled kernel as it is built, although torch's is then used.
    torch.ops._C.gelu_quick = do_nothing
    # vLLM's three kinds of attention need compiled kernels and the engine's caches.
    Attention.forward = attend
    MLAAttention.forward = attend_to_latents
    gdn_attention.register_cpu_gdn_attention_ops = do_nothing
    torch.ops.vllm.cpu_gdn_attention_core = apply_delta_rule
    # The CPU's expert kernels are not in the wheel, and they would repack the weights. Triton's, for GPUs,
    # take the weights as loaded, so the model is built for those and the arithmetic is done in torch.
    moe.select_unquantized_moe_backend = lambda moe_config: (moe.UnquantizedMoeBackend.TRITON, None)
    moe.UnquantizedFusedMoEMethod._setup_kernel = do_nothing
    moe.UnquantizedFusedMoEMethod.is_monolithic = False
    moe.UnquantizedFusedMoEMethod.apply = apply_experts
    # The same for FP8. Kernels repack only after the loader has run, and these leave the activations alone.
    fp8.init_fp8_linear_kernel = lambda **_: SimpleNamespace(
        process_weights_after_loading=do_nothing, apply_weights=apply_fp8_linear, input_quant_key=do_nothing
    )
    fp8.Fp8Config.get_supported_act_dtypes = lambda config: [torch.bfloat16, torch.float32]
    fp8.select_fp8_moe_backend = lambda **_: (None, None)
    fp8.Fp8MoEMethod._setup_kernel = do_nothing
    fp8.Fp8MoEMethod.is_monolithic = False
    fp8.Fp8MoEMethod.apply = apply_experts


def do_nothing(*args, **kwargs):
    pass


def use_plain_linear(layer, remove_weight):
    layer.cpu_linear = F.linear


def apply_fp8_linear(layer, x, bias):
    return F.linear(x, matrix(layer, "weight"), bias)


def matrix(layer, name):
    weight, scales = getattr(layer, name), getattr(layer, f"{name}_scale_inv", None)
    if scales is None:
        return weight
    (rows, columns), (height, width) = weight.shape[-2:], layer.weight_block_size
    return weight.float() * scales[..., torch.arange(rows)[:, None] // height, torch.arange(columns) // width]


def attend(layer, query, key, value):
    """The sequence must be shorter than any sliding window."""
    q, k, v = (x.reshape(len(x), -1, layer.head_size) for x in (query, key, value))
    k, v = (x.repeat_interleave(layer.num_heads // layer.num_kv_heads, dim=1) for x in (k, v))
    return attend_causally(q, k, v, layer.impl.scale, layer.impl.logits_soft_cap, layer.impl.sinks)


def attend_to_latents(layer, query, latent, rotary_key, **_):
    """DeepSeek's attention: each head's key and value are expanded from one latent vector per token."""
    expanded, _ = layer.kv_b_proj(latent)
    per_head = expanded.unflatten(-1, (layer.num_heads, -1))
    plain_key, value = per_head.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
    key = torch.cat([plain_key, rotary_key.expand(-1, layer.num_heads, -1)], dim=-1)
    return attend_causally(query, key, value, layer.scale)


def attend_causally(query, key, value, scale, soft_cap=None, sinks=None):
    """The inputs are [tokens, heads, size]. A head's sink takes a share of the softmax, and has no value."""
    length = len(query)
    scores = torch.einsum("thd,shd->hts", query, key) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    is_future = torch.ones(length, length, dtype=torch.bool).triu(1)
    scores = scores.masked_fill(is_future, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], dim=-1)
    shares = scores.softmax(-1)[..., :length]
    return torch.einsum("hts,shd->thd", shares, value).flatten(1)


def apply_delta_rule(projected, write_gate, decay_gate, out, layer_name):
    """The core of a gated delta net: a short convolution, then a recurrence on one matrix per value head."""
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    length, heads, value_size = out.shape
    padded = F.pad(projected.T, (layer.conv_kernel_size - 1, 0))
    mixed = F.silu(F.conv1d(padded, layer.conv1d.weight, layer.conv1d.bias, groups=len(padded))).T
    key_width = layer.key_dim // layer.tp_size
    queries, keys, values = mixed.split([key_width, key_width, heads * value_size], dim=-1)
    queries, keys = (unit_heads(x, layer.head_k_dim, heads) for x in (queries, keys))
    values = values.reshape(out.shape)
    decays = torch.exp(-layer.A_log.exp() * F.softplus(decay_gate + layer.dt_bias))
    strengths = write_gate.sigmoid()
    memory = torch.zeros(heads, layer.head_k_dim, value_size)
    for t in range(length):
        memory *= decays[t, :, None, None]
        error = values[t] - torch.einsum("hk,hkv->hv", keys[t], memory)
        memory += torch.einsum("h,hk,hv->hkv", strengths[t], keys[t], error)
        out[t] = torch.einsum("hk,hkv->hv", queries[t], memory) / layer.head_k_dim**0.5


def unit_heads(x, size, count):
    """Split `x` into heads of length 1, and repeat each until there are `count`."""
    heads = x.unflatten(-1, (-1, size))
    heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)
    return heads.repeat_interleave(count // heads.shape[1], dim=1)


def apply_experts(method, layer, x, topk_weights, topk_ids, **_):
    """This rank's term of the sum over ranks. Under expert parallelism, others' experts are mapped to -1."""
    ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
    inner = torch.einsum("th,tkih->tki", x, matrix(layer, "w13_weight")[ids])
    if method.moe.has_bias:
        inner += layer.w13_bias[ids]
    outputs = torch.einsum(
        "tki,tkhi->tkh", activate(layer.activation, inner), matrix(layer, "w2_weight")[ids]
    )
    if method.moe.has_bias:
        outputs += layer.w2_bias[ids]
    return torch.einsum("tkh,tk->th", outputs, topk_weights * (ids >= 0))


def activate(activation, inner):
    if activation == MoEActivation.SWIGLUOAI:
        return SwigluOAIAndMul().forward_native(inner)
    assert activation == MoEActivation.SILU, activation
    gate, up = inner.chunk(2, dim=-1)
    return F.silu(gate) * up

"""Plain torch in place of the SGLang kernels that need a GPU, a compiled library or the engine's caches.

Each replacement reads the weights that the kernel reads. None of them builds, cuts, names or loads a weight.
"""

import torch
import torch.nn.functional as F
from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated
from sglang.srt import runtime_context
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.rotary_embedding import get_rope

# Qwen3.5 looks these up in the compiled library as it is imported. `replace` leads around all four.
for _name in (
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
):
    torch.library.define(f"sgl_kernel::{_name}_cpu", "() -> ()")

from sglang.srt.models import deepseek_v2, qwen2_5_vl, qwen2_moe, qwen3_5  # noqa: E402


def replace():
    # SGLang's attention needs the engine's KV cache, and its linear attention the engine's recurrent state.
    RadixAttention.forward = attend
    RadixLinearAttention.forward = apply_delta_rule
    # The attention backend would choose. Every decoding step takes this form, which multiplies by matrices
    # that the loader has to derive from kv_b_proj.
    deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: (
        deepseek_v2.AttnForwardMethod.MLA
    )
    # On a CPU, DeepSeek has the YaRN rotation only. This is the function that a GPU calls.
    deepseek_v2.get_rope_wrapper = lambda *sizes, device, **settings: get_rope(*sizes, **settings)
    # The engine asks for the last token's logits only.
    LogitsProcessor.forward = score_every_token
    # SGLang's fallback for a CPU fails on experts that another rank holds.
    fused_moe_native.moe_forward_native = mix_experts
    # These three are Triton kernels.
    qwen2_moe.fused_gate_sigmoid_mul_add = add_shared_expert
    fused_norm_gate.FusedRMSNormGated.forward = normalize_and_gate
    layernorm_gated.RMSNorm.forward = normalize_and_gate
    # Qwen3.5 has unfused forms of its compiled kernels, but does not choose them on a CPU.
    layer = qwen3_5.Qwen3_5AttentionDecoderLayer
    layer.forward_prepare_fused_gate = layer.forward_prepare_native
    layer._apply_qk_norm = normalize_heads
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
    # Qwen2.5-VL takes any patch that is not 14 by 14 pixels for the tower's finished output.
    qwen2_5_vl.Qwen2_5_VLForConditionalGeneration.get_image_feature = run_tower


def attend(layer, query, key, value, forward_batch, positions=None, sinks=None, **extra):
    """Causal attention over one sequence that is shorter than any sliding window."""
    if positions is not None:  # Qwen3-MoE and gpt-oss leave the rotation to their attention layers.
        query, key = layer.rotary_emb(positions, query, key)
    if extra.get("q_rope") is not None:  # DeepSeek keeps the rotated part of each head apart.
        query, key = torch.cat([query, extra["q_rope"]], -1), torch.cat([key, extra["k_rope"]], -1)
    length, heads = len(query), layer.tp_q_head_num
    q = query.reshape(length, heads, -1)
    k, v = (repeat_heads(x.reshape(length, layer.tp_k_head_num, -1), heads) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scaling
    if layer.logit_cap:
        scores = cap(scores, layer.logit_cap)
    scores = scores + torch.full((length, length), -torch.inf).triu(1)
    if sinks is not None:  # A sink takes its share of the softmax, and has no value.
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(heads, length, 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v).flatten(1)


def apply_delta_rule(layer, forward_batch, mixed_qkv, a, b):
    """A causal convolution, then the gated delta rule from an empty state, one token at a time."""
    length, heads = len(mixed_qkv), layer.num_v_heads
    channels, width = layer.conv_weights.shape
    padded = F.pad(mixed_qkv.T, (width - 1, 0))
    mixed = F.silu(F.conv1d(padded, layer.conv_weights[:, None], layer.bias, groups=channels)).T
    query, key, value = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
    query, key = (repeat_heads(x.reshape(length, layer.num_k_heads, -1), heads) for x in (query, key))
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    value = value.reshape(length, heads, -1)
    decays = torch.exp(-layer.A_log.exp() * F.softplus(a + layer.dt_bias))
    state = torch.zeros(heads, layer.head_k_dim, layer.head_v_dim)
    outputs = []
    for q, k, v, decay, rate in zip(query, key, value, decays, b.sigmoid(), strict=True):
        state = state * decay[:, None, None]
        error = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", rate, k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs)[None] * layer.head_k_dim**-0.5


def mix_experts(layer, hidden, routing, settings):
    """This rank's share of the experts' output. The dispatcher has numbered other ranks' experts -1."""
    total = torch.zeros_like(hidden)
    for expert in range(layer.num_local_experts):
        w13_bias = layer.w13_weight_bias[expert] if layer.with_bias else None
        w2_bias = layer.w2_weight_bias[expert] if layer.with_bias else None
        inner = activate(F.linear(hidden, layer.w13_weight[expert], w13_bias), settings)
        share = (routing.topk_weights * (routing.topk_ids == expert)).sum(-1, keepdim=True)
        total += share * F.linear(inner, layer.w2_weight[expert], w2_bias)
    return total


def activate(gate_and_up, settings):
    if settings.gemm1_alpha is None:
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate) * up
    # In gpt-oss the two take turns, and are clamped.
    limit = settings.gemm1_clamp_limit
    gate, up = gate_and_up[:, 0::2].clamp(max=limit), gate_and_up[:, 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(gate * settings.gemm1_alpha) * (up + 1)


def add_shared_expert(hidden, gate, shared, total):
    total += torch.sigmoid(hidden @ gate)[:, None] * shared


def normalize_and_gate(norm, hidden, gate):
    return F.rms_norm(hidden, norm.weight.shape, norm.weight, norm.eps) * F.silu(gate)


def normalize_heads(layer, query, key):
    pairs = ((layer.q_norm, query), (layer.k_norm, key))
    return [norm(x.reshape(-1, layer.head_dim)).view(x.shape) for norm, x in pairs]


def run_tower(model, images):
    (image,) = images
    return model.visual(image.feature, grid_thw=image.image_grid_thw)


def score_every_token(processor, tokens, hidden, head, batch, *_, **__):
    logits = runtime_context.get_parallel().tp_group.all_gather(F.linear(hidden, head.weight))
    logits = logits[:, : processor.vocab_size] * (processor.logit_scale or 1)
    return cap(logits, processor.final_logit_softcapping) if processor.final_logit_softcapping else logits


def repeat_heads(x, heads):
    return x.repeat_interleave(heads // x.shape[1], 1)


def cap(x, limit):
    return limit * torch.tanh(x / limit)

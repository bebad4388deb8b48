"""vLLM's `sharded_state`: each rank's parameters exactly as its model holds them."""

import re
import shlex
import struct
from collections.abc import Sequence
from dataclasses import replace

from shardflow.index.dtypes import DType
from shardflow.index.schemes import Scheme
from shardflow.layouts.layout import (
    Detection,
    DetectionHints,
    Layout,
    QuantisedSupport,
    Release,
    Table,
    Variants,
    spread,
)
from shardflow.layouts.names import Naming
from shardflow.layouts.settings import SidecarFiles, Sidecars
from shardflow.layouts.table import Constant, Form
from shardflow.models.configs import Config
from shardflow.models.model import Model
from shardflow.wording import either

_PART = r"-part-(?P<part>[0-9]{1,6})\.safetensors"
_RANK = re.compile(r"model-rank-(?P<rank>[0-9]{1,6})" + _PART)
_STAGED = re.compile(r"model-pp-(?P<stage>[0-9]{1,6})-tp-(?P<rank>[0-9]{1,6})" + _PART)
_MOE_ALIGNMENT = 128
FP8_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "glm4_moe", "deepseek_v3")
"""Those whose block FP8 its loader has taken."""
_MINUS_ONE = {
    "bfloat16": struct.pack("<f", -1)[2:],
    "float16": struct.pack("<e", -1),
    "float32": struct.pack("<f", -1),
    "float64": struct.pack("<d", -1),
}
KEEP_THE_SIZE = "Keep to that size: the files of more ranks load with only a warning, and give garbage."


def _sidecar_files(model: Model, config: Config, form: Form) -> SidecarFiles:
    warnings = []
    if (width := model.expert_ffn * form.ep // form.tp) % _MOE_ALIGNMENT:
        warnings.append(
            f"a rank's experts are {width} wide, no multiple of {_MOE_ALIGNMENT}. Some of vLLM's MoE kernels "
            "pad them, and then load these files wrongly with only a warning: serve with --moe-backend triton"
        )
    if model.family == "qwen2" and form.tp > 1 and "AutoConfig" in (config.get("auto_map") or ()):
        warnings.append(
            "serve without --trust-remote-code: with the config's own class, vLLM may expect whole tensors, "
            "and load these files wrongly with only a warning"
        )
    return SidecarFiles(warnings=warnings)


def _usage(release: Release) -> str:
    form, model = release.form, release.model
    flags = f"--tensor-parallel-size {form.tp}"
    flags += f" --pipeline-parallel-size {form.pp}" if form.pp > 1 else ""
    flags += "".join(f" {flag}" for flag in release.flags)
    lines = [f"vllm serve {shlex.quote(release.folder)} --load-format sharded_state {flags}"]
    if release.url.startswith("s3://"):
        lines.append(
            f"From S3: vllm serve {shlex.quote(release.url)} --load-format runai_streamer_sharded {flags}"
        )
    lines.append(KEEP_THE_SIZE)
    if model and form.options.get("scales") != "no":
        lines.append("A vLLM that reports an unknown `_k_scale` needs --layout-option scales=no.")
    return "\n".join(lines)


def _has_scales(hints: DetectionHints) -> bool:
    return hints.has("attn._k_scale")


def _recognises(hints: DetectionHints) -> bool:
    """By its file names, because `qkv_proj` elsewhere may be in any order. SGLang has the same ones."""
    own_keys = _has_scales(hints) or hints.has(".routed_experts.w2_weight")
    return bool(_STAGED.fullmatch(hints.file) or (_RANK.fullmatch(hints.file) and own_keys))


def unset_scale(key: str, dtype: DType) -> Constant:
    return Constant(key, dtype, (), _MINUS_ONE[dtype.name], "-1, for a scale that is not set")


def _unset_scales(usual: Sequence[Constant], dtype: DType) -> list[Constant]:
    """Beside each `_k_scale`, a quantised model has a `k_scale` into which a checkpoint's would be loaded.

    Latent attention has none."""
    constants = []
    for each in usual:
        module, _, name = each.key.rpartition(".")
        if name in ("_q_scale", "_k_scale", "_v_scale", "_prob_scale") and not module.endswith(".mla_attn"):
            constants.append(replace(unset_scale(f"{module}.{name[1:]}", dtype), stage=each.stage))
    return constants


def _quantised_objection(scheme: Scheme, model: Model | None) -> str:
    if not scheme.is_block_fp8 or scheme.block != (128, 128):
        return (
            f"vllm holds only block FP8 (128x128) with dynamic activations, not {scheme.name} as it is here"
        )
    if "uint8" in scheme.slots[1].dtypes:
        return "vllm would take scales that are stored as uint8 for plain numbers, so they need --dequantize"
    if model and model.family not in FP8_FAMILIES:
        return f"vllm holds block FP8 only for {either(FP8_FAMILIES)}"
    return ""


VLLM = Layout(
    "vllm",
    Naming(
        ranks={".safetensors": "model-rank-{rank}-part-{part}.safetensors"},
        staged="model-pp-{stage}-tp-{rank}-part-{part}.safetensors",
        patterns=(_RANK, _STAGED),
        always_numbered=True,
    ),
    _usage,
    format="safetensors",
    only_formats=("safetensors",),
    table=Table(
        has_file=True,
        has_ep=True,
        stages=lambda layers, pp: spread(layers, pp, range(pp - 2, -1, -1)),
    ),
    variants=Variants(
        {"scales": ("yes", "no")}, lambda hints, model: {} if _has_scales(hints) else {"scales": "no"}
    ),
    detection=Detection(_recognises),
    sidecars=Sidecars(needs_config=True, make_files=_sidecar_files),
    quantised=QuantisedSupport(_quantised_objection, _unset_scales, takes_strays=False),
)

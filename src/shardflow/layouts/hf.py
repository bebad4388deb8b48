"""transformers' names on a disk."""

from collections.abc import Collection

from shardflow.layouts import plain
from shardflow.layouts.layout import (
    DetectionHints,
    ExtraKeys,
    Layout,
    QuantisedSupport,
    Release,
    Table,
    Variants,
)
from shardflow.layouts.names import PRETRAINED
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.table import COPY, Form, Options
from shardflow.models.model import Model

_GATES = {
    "separate": (".experts.0.gate_proj.weight", ".experts.0.w1.weight"),
    "stacked": (".experts.gate_up_proj",),
    "projs": (".experts.gate_projs",),
    "deepep": (".experts.gate_and_up_projs",),
}
"""A form goes by the gate's name: `down_projs` has one name in two orientations, and may be square."""


def _forms_of_experts(keys: Collection[str]) -> list[str]:
    return [name for name, endings in _GATES.items() if any(key.endswith(endings) for key in keys)]


def _detect(hints: DetectionHints, model: Model) -> Options:
    """And, where a part of the model has several names, the longest that the keys start with."""
    forms = [name for name in _forms_of_experts(hints.rank) if name != "separate" and model.experts]
    options = {"experts": forms[0]} if forms else {}
    for name, spellings in HF.resolve(model, Form()).spellings:
        found = [each for each in spellings if any(key.startswith(f"{each}.") for key in hints.rank)]
        options |= {name: max(found, key=len)} if found else {}
    return options


def _shown_by(keys: Collection[str]) -> Options:
    shown = sorted(_forms_of_experts(keys))
    return {"experts": " and ".join(shown)} if shown else {}


def _usage(release: Release) -> str:
    if release.tp > 1:
        return (
            f"{plain.usage(release)}\nfrom_pretrained reads only one rank: convert with --tp 1 for that.\n"
            "vLLM does not read these ranks either: it needs --layout vllm."
        )
    if release.form.options.get("experts") in ("projs", "deepep"):
        return f"{plain.usage(release)}\nFor from_pretrained, these experts need --layout hf."
    return f"Load with transformers: from_pretrained({release.folder!r})."


HF = Layout(
    "hf",
    PRETRAINED,
    _usage,
    format="safetensors",
    table=Table(has_file=True, prefix="model.", head_is_optional=True, derived=lambda family: family.saved),
    extra_keys=ExtraKeys({"*.rotary_emb.inv_freq": COPY}, recomputed=("*.rotary_emb.inv_freq",)),
    variants=Variants({"experts": tuple(_GATES)}, _detect, _shown_by),
    sidecars=Sidecars(needs_config=True),
    quantised=QuantisedSupport(),
)

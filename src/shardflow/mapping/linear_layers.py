"""Which of a model's tensors are the linear layers of its language model, and so may be quantised."""

import re

from shardflow.errors import RequestError
from shardflow.layouts.table import Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Module
from shardflow.mapping.model_keys import transformers_rows
from shardflow.mapping.references import skeleton_for
from shardflow.models.configs import HF_FAMILIES
from shardflow.models.skeleton import Skeleton

_IN_A_LAYER = re.compile(r"\.[0-9]+\.")
_ROUTER = re.compile(r"(^|\.)(router|wg|gate|\w+_gate)\.")
_TOO_SMALL = re.compile(r"\.in_proj_(a|b|ba)\.")
"""A gated delta net has one row for each head in these, and vLLM fuses them."""
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def modules_of(mapped: MappedSource) -> tuple[Module, ...]:
    """By their names on a disk and in a live model. A layer's experts also count as one."""
    skeleton = skeleton_for(mapped.identity.description, mapped.remapped.ranks[0])
    if skeleton is None:
        raise RequestError(
            "--quantize needs a config that transformers knows, to tell which matrices are linear layers",
            advice="Give it with --model.",
        )
    parts: dict[str, set[str]] = {}
    linear: set[str] = set()
    for row in transformers_rows(mapped):
        if mapped.arrangement.weights.keys() >= set(row.parts):
            linear.update(row.parts if _is_linear(row, mapped, skeleton) else ())
            for name in _module_names(row.key) | _module_names(skeleton.own_name(row.key)):
                parts.setdefault(name, set()).update(row.parts)
    return tuple(Module(name, frozenset(own), own <= linear) for name, own in sorted(parts.items()))


def _is_linear(row: Row, mapped: MappedSource, skeleton: Skeleton) -> bool:
    name, weight = skeleton.own_name(row.key), mapped.arrangement.weights[row.parts[0]]
    if len(weight.axes) < 2 or not weight.dtype.castable:
        return False
    if not _IN_A_LAYER.search(name) or _ROUTER.search(name) or _TOO_SMALL.search(name):
        return False
    if skeleton.needs_float32(name, "float16"):  # transformers would not look for their scales
        return False
    if (model := mapped.identity.description.model) and model.family in HF_FAMILIES:
        return not row.is_extra or skeleton.has(row.key)  # their layers have no other kind of matrix
    return name.startswith(skeleton.decoder) and skeleton.kinds.get(name) in ("linear", "experts")


def _module_names(key: str) -> set[str]:
    if key.endswith("bias"):
        return set()
    names = {key.removesuffix(".weight")} if key.endswith(".weight") else set()
    return names | {match[0]} if (match := _EXPERTS.match(key)) and not _ROUTER.search(key) else names

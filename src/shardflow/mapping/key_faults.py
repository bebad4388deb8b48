"""Why a key cannot hold its tensors. A table from a user's file or a damaged manifest may say anything."""

from collections.abc import Iterator, Sequence

from shardflow.layouts.table import Form
from shardflow.models.family import Key
from shardflow.models.model import Axis

_Axes = tuple[Axis, ...]


def fault_of(key: Key, parts: Sequence[_Axes | None], form: Form, ep_adds_ranks: bool) -> str | None:
    """`parts` are those of one instance of the key, slab by slab."""
    known = [axes for axes in parts if axes is not None]
    if len(known) < len(parts):
        return "it holds a tensor that the model does not have"
    slab = known[: len(key.holds)]
    if known != slab * (len(known) // len(slab)):
        return "it stacks tensors of different shapes"
    faults = (*_of_numbers(key, form, ep_adds_ranks), *_of_fields(key))
    return next(iter(faults), None) or next(_of_shapes(key, slab), None)


def _of_numbers(key: Key, form: Form, ep_adds_ranks: bool) -> Iterator[str]:
    if ("{i}" in key.name and not key.layers) or ("{e}" in key.name and not key.experts):
        yield "its name has a number that its tensors do not have"
    if any(len(key.layers) > 1 and "{i}" not in part for part in key.holds) or len({*key.holds}) < len(
        key.holds
    ):
        yield "it holds a tensor twice"
    if len(key.leading) > 2:
        yield "it can stack only two of layers, experts and parts"
    if key.stacks_layers and form.pp > 1 and not form.chunked:
        yield "only DCP can stack the layers of several stages"
    is_dealt_by_slab = key.stacks_experts and len(key.leading) == 1
    if key.ep and not (key.experts if ep_adds_ranks else is_dealt_by_slab):
        yield "ep needs a key that stacks experts, and nothing else"


def _of_fields(key: Key) -> Iterator[str]:
    cuts = [name for name in ("repeat", "pad", "groups", "uneven") if getattr(key, name)]
    if cuts and key.split is None:
        yield f"{cuts[0]} needs a split"
    if len(cuts) > 1:
        yield f"{' and '.join(cuts)} exclude each other"
    if key.along and key.split is not None:
        yield "split and along exclude each other"
    if key.rotary and (key.split or key.along or key.pad or key.uneven):
        yield "rotary needs whole heads along dim 0"


def _of_shapes(key: Key, slab: list[_Axes]) -> Iterator[str]:
    axis, dims = key.along if key.split is None else key.split, len(slab[0])
    if axis >= dims and (axis or key.split is not None or len(slab) > 1):
        yield f"its tensors have no dim {axis}"
    if key.transposed and dims != 2:
        yield "only a matrix can be transposed"
    fused = None if key.stacked or key.pad else axis
    if len({(len(axes), *(a.length for n, a in enumerate(axes) if n != fused)) for axes in slab}) > 1:
        yield "its tensors have shapes that cannot be joined"
    if key.groups and any(axes[axis].length % key.groups for axes in slab):
        yield f"its tensors do not fall into {key.groups} groups"
    if rotary := key.rotary:
        if rotary.head % 2:
            yield f"a head of {rotary.head} rows has no rotary pairs"
        for axes in slab[: rotary.parts]:
            rows = axes[0].length if axes else 1
            uncut = rows // key.groups if key.groups else rows if key.split is None else axes[0].width
            if uncut % rotary.head:
                yield f"its rows are not whole heads of {rotary.head}"

"""Megatron's training state in torch_dist: moments under their weights' keys, and a file of plain values."""

import re

from shardflow.errors import RequestError
from shardflow.index.entries import Index, Path, inside
from shardflow.index.tensors import OnDisk
from shardflow.layouts.megatron_args import COMMON_ITEM

_SLOT = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.(?P<slot>\w+)\.(?P<weight>.+)")
_BY_RANK = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.distributed\.")
_MASTERS = ("param", "fp32_param")
SAVE_AGAIN = (
    "Resume it in Megatron-LM, and save it with --ckpt-format torch_dist and "
    "--dist-ckpt-optim-fully-reshardable."
)


def common_state(index: Index, common_file: Index | None) -> Index | None:
    """All that Megatron does not shard. Newer versions keep it in the DCP."""
    if common_file is not None:
        return common_file
    return inside(index, COMMON_ITEM, "0") or None


def with_masters(url: str, index: Index) -> tuple[Index, Index, dict[Path, str]]:
    """The index with each master in its weight's place; the moments by weight and slot; and their names."""
    paths = {".".join(path): path for path in index}
    if any(map(_BY_RANK.match, paths)):
        raise RequestError(
            f"the optimizer of {url} is saved in nameless buckets, as dp_reshardable and "
            "dp_zero_gather_scatter have it",
            advice=SAVE_AGAIN,
        )
    weights = dict(index)
    moments: Index = {}
    origins: dict[Path, str] = {}
    for name, path in paths.items():
        if (match := _SLOT.fullmatch(name)) is None:
            continue
        entry, weight = weights.pop(path), index.get(paths.get(match["weight"], ()))
        if not (isinstance(entry, OnDisk) and isinstance(weight, OnDisk) and entry.shape == weight.shape):
            raise RequestError(f"{name} does not have the shape of a weight in {url}", advice=SAVE_AGAIN)
        if (place := (match["weight"], match["slot"])) in origins:
            raise RequestError(f"{url} has both {origins[place]} and {name}")
        origins[place] = name
        if match["slot"] in _MASTERS:
            weights[paths[match["weight"]]] = entry
        else:
            moments[place] = entry
    return weights, moments, origins

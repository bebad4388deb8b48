"""What tensors show by themselves: that they were saved empty, or are quantised, whatever a config says."""

from shardflow.errors import Objection
from shardflow.index.entries import Index, Rank
from shardflow.index.key_names import is_quantised_part
from shardflow.source.sidecars import Description
from shardflow.source.zero_files import ADVICE
from shardflow.wording import count, some

_NOT_WEIGHTS = ("position_ids", "position_index", ".bias")
"""Buffers of integers and masks that plain models have."""
_VALUES = (".weight", ".qweight", ".weight_packed")
_ACTIVATION_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".input_scale")


def empty_weights(index: Index, rank: Rank) -> list[Objection]:
    weights = [key for key in rank if key.endswith("weight")]
    is_deepspeed = ("ds_version",) in index or ("param_shapes",) in index
    empty = [key for key in (rank if is_deepspeed else weights) if rank[key].shape == (0,)]
    if not empty or not (is_deepspeed or 2 * len(empty) >= len(weights)):
        return []
    summary = f"it has {count(len(empty), 'tensor')} of shape [0], as DeepSpeed ZeRO-3 leaves its parameters"
    return [Objection(f"{summary}: {some(empty, 2)}", advice=ADVICE)]


def packed_keys(rank: Rank) -> set[str]:
    """Those whose shapes tell nothing. bitsandbytes may pack into floats, with its state below the key."""
    with_state = {key.rpartition(".")[0] for key in rank if key.endswith(".absmax")}
    return with_state | {
        key
        for key, tensor in rank.items()
        if not (tensor.dtype.castable or tensor.dtype.name.startswith("float8"))
    }


def false_quantisation(description: Description, rank: Rank) -> list[Objection]:
    """A loader would take plain weights for packed ones, or leave the quantised layers at random."""
    settings = (description.config or {}).get("quantization_config")
    if not isinstance(settings, dict) or not settings:
        return []
    if settings.get("quantization_mode") == "online" or settings.get("format") == "dense":
        return []  # these schemes store plain weights
    for key, tensor in rank.items():
        is_packed = not tensor.dtype.castable and len(tensor.shape) > 1 and not key.endswith(_NOT_WEIGHTS)
        if is_packed or is_quantised_part(key) or key.endswith(_ACTIVATION_SCALES):
            return []
    summary = f"{description.origin} has a quantization_config, but the weights are not quantised"
    return [Objection(summary, advice="Give the config of the unquantised model with --model.")]


def missing_scales(description: Description, rank: Rank) -> list[Objection]:
    """Under a quantization_config, narrow values mean nothing without something beside them."""
    if not (description.config or {}).get("quantization_config"):
        return []
    values = [key for key, tensor in rank.items() if key.endswith(_VALUES) and not tensor.dtype.castable]
    others = (key for key in rank if not key.endswith((*_VALUES, ".bias", *_ACTIVATION_SCALES)))
    scaled = {module for key in others for module in (key.rsplit(".", 1)[0], key.rsplit(".", 2)[0])}
    bare = [key for key in values if key.rpartition(".")[0] not in scaled]
    summary = f"it has {count(len(bare), 'quantised tensor')} without scales: {some(bare)}"
    return [Objection(summary)] if bare else []

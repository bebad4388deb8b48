"""One module's update as a tensor of its weight's shape."""

from collections.abc import Mapping

from shardflow.index.boxes import Shape
from shardflow.index.dtypes import DTYPES
from shardflow.index.tensors import LowRank
from shardflow.mapping.adapter_keys import Held
from shardflow.models.lora import LoraSettings


def low_rank(
    held: Mapping[str, Held], name: str, shape: Shape, settings: LoraSettings, is_transposed: bool
) -> LowRank | str:
    """Or why there is none. `name` is what the config's patterns match.

    Shapes tell whether the weight has its inputs on the rows. Only for a square does `is_transposed`."""
    is_embedding = "embedding A" in held or "embedding B" in held
    pair = ("embedding B", "embedding A") if is_embedding else ("B", "A")
    if others := sorted(held.keys() - {*pair, "bias", "magnitudes"}):
        return f"it has {held[others[0]].origin} too"
    if lacking := [role for role in pair if role not in held]:
        return f"its matrix {lacking[0]} is missing"
    if ("magnitudes" in held) != bool(settings.use_dora):
        return (
            f"use_dora is {bool(settings.use_dora)}, but it has {'no ' * bool(settings.use_dora)}magnitudes"
        )
    b, a = (held[role].tensor for role in pair)
    if not (a.nbytes and b.nbytes):
        return "its matrices are empty, as when ZeRO-3 has not gathered them"
    if len(a.shape) != 2 or len(b.shape) != 2 or len(shape) not in (2, 3):
        return "only matrices are merged, and no convolutions"
    rank = settings.rank_of(name) * (shape[0] if len(shape) == 3 else 1)
    if (b.shape[1], a.shape[0]) != (rank, rank):
        found = f"B is {list(b.shape)} and A {list(a.shape)}"
        return f"by the adapter's config its rank is {settings.rank_of(name)}, but {found}"
    product = b.shape[0], a.shape[1]
    if is_embedding or product != product[::-1]:
        is_transposed = is_embedding or shape[-2:] != product
    if shape[-2:] != (product[::-1] if is_transposed else product):
        return f"its update is {list(product)}, but the model's tensor is {list(shape)}"
    return LowRank(shape, DTYPES["float64"], (b, a), settings.scale_of(name), is_transposed)

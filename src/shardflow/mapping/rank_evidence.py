"""What a checkpoint's own tensors say about the number and order of its ranks.

Cosmos's file names do not give the number, and the first half of a model's ranks would merge into a
well-formed model of half the width.
"""

from shardflow.errors import RequestError
from shardflow.index.entries import Rank
from shardflow.index.stored import Stored
from shardflow.index.tensors import Tensor
from shardflow.models.configs import PRESETS
from shardflow.models.model import Model
from shardflow.source.discovery import check_ranks
from shardflow.source.fetched import Source
from shardflow.wording import count


def released_ranks(model: Model, tp: int) -> int | None:
    """How many ranks a released model would need, if `tp` of them add up to `model`."""
    for preset in PRESETS.values():
        widths = [(preset.heads, model.heads), (preset.kv_heads, model.kv_heads), (preset.ffn, model.ffn)]
        if (preset.dim, preset.head_dim) == (model.dim, model.head_dim) and model.heads:
            ranks = preset.heads * tp // model.heads
            if all(full * tp == seen * ranks for full, seen in widths):
                return ranks
    return None


def _strip(tensor: Tensor) -> tuple[int, int] | None:
    """Which of how many equal strips of columns this is. NVIDIA's script saves views, and they remember."""
    if not isinstance(tensor, Stored) or tensor.storage is None:
        return None
    if len(tensor.shape) != 2 or not tensor.nbytes or tensor.contiguous:
        return None
    strips, columns = tensor.storage.size // tensor.nbytes, tensor.shape[1]
    if tensor.storage.size != strips * tensor.nbytes or tensor.strides != (strips * columns, 1):
        return None
    position, spare = divmod(tensor.offset - tensor.storage.offset, columns * tensor.dtype.size)
    return None if spare else (position, strips)


def check_views(source: Source, ranks: list[Rank]) -> bool:
    """Refuse ranks whose views show some to be missing or swapped. True if they vouch for the number."""
    views = [set(filter(None, map(_strip, rank.values()))) for rank in ranks]
    if not source.numbered or any(len(found) != 1 for found in views):
        return False
    places = [found.pop() for found in views]
    expect_ranks(source, places[0][1], " by the strides of its tensors")
    swapped = [
        f"{file.name} holds the share of rank {position}"
        for rank, (file, (position, _)) in enumerate(zip(source.files, places, strict=True))
        if position != rank
    ]
    if swapped:
        raise RequestError(f"the rank files of {source.url} are misnamed", swapped)
    return True


def expect_ranks(source: Source, ranks: int, witness: str) -> None:
    check_ranks(source.url, list(range(len(source.ranks))), ranks, witness)


def unknown_rank_count(source: Source, obstacle: str, by_model: bool = True) -> RequestError:
    tp, other = source.savers or len(source.ranks), ", or give --model" if by_model else ""
    advice = f"The names do not say. Confirm it with --source-tp {tp}{other}.\n{obstacle}"
    files = "the rank file" if tp == 1 else f"the {tp} rank files"
    files = f"the {count(tp, 'rank')}" if source.savers else files
    headline = f"cannot tell whether {files} of {source.url} {'is' if tp == 1 else 'are'} all that there were"
    return RequestError(headline, advice=advice.strip())

"""Expert-parallel ranks that have files of their own, joined into ranks that each have every expert."""

from shardflow.index.entries import CopyName, Index, Value
from shardflow.layouts import NAMINGS
from shardflow.layouts.table import expert_copy
from shardflow.source.pipeline_stages import join_stages, numbers_in, renumbered

_FINAL_NORM = "decoder.final_layernorm.weight"


def are_expert_ranks(file: str, ranks: list[Index]) -> bool:
    """Megatron names them as it names stages. But a first stage of several never has the final norm."""
    has_them = any(naming.local_experts and naming.match(file) for naming in NAMINGS)
    return has_them and any(path[-1].endswith(_FINAL_NORM) for path in ranks[0])


def join_ranks(file: str, ranks: list[Index], pp: int, ep: int) -> tuple[list[Index], set[str]]:
    """`ranks` lie stage by stage, and in each by expert-parallel rank. What is no expert comes as copies, and
    the names given to all copies are returned too."""
    tp = len(ranks) // pp // ep
    groups = [[index for n, index in enumerate(ranks) if n // tp % ep == group] for group in range(ep)]
    joined, copies = join_stages(file, groups[0], pp)
    for group in range(1, ep):
        local = next(filter(None, (naming.local_experts for naming in NAMINGS if naming.match(file))))
        before, joined = numbers_in(joined, local), [dict(whole) for whole in joined]
        for whole, index in zip(joined, join_stages(file, groups[group], pp)[0], strict=True):
            for path, entry in renumbered(index, local, before).items():
                if path not in whole:
                    whole[path] = entry
                elif not isinstance(entry, Value):
                    copy = (*path[:-1], CopyName.of(path[-1], expert_copy(path[-1], group)))
                    whole[copy] = entry
                    copies.add(".".join(copy))
    return joined, copies

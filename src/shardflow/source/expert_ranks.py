"""Expert-parallel ranks that have files of their own, joined into ranks that each have every expert."""

from shardflow.index.entries import Index, Value
from shardflow.index.key_names import is_extra_state
from shardflow.layouts import NAMINGS
from shardflow.layouts.table import expert_copy
from shardflow.source.pipeline_stages import numbers_in, renumbered

_FINAL_NORM = "decoder.final_layernorm.weight"


def are_expert_ranks(file: str, ranks: list[Index]) -> bool:
    """Megatron names them as it names stages. But a first stage of several never has the final norm."""
    has_them = any(naming.local_experts and naming.match(file) for naming in NAMINGS)
    return has_them and any(path[-1].endswith(_FINAL_NORM) for path in ranks[0])


def join_expert_ranks(file: str, ranks: list[Index], pp: int, ep: int) -> list[Index]:
    """`ranks` lie stage by stage, and in each by expert-parallel rank. What is no expert comes as copies."""
    if ep == 1:
        return ranks
    local = next(filter(None, (naming.local_experts for naming in NAMINGS if naming.match(file))))
    tp = len(ranks) // pp // ep
    joined: list[Index] = [{} for _ in range(pp * tp)]
    for number, index in enumerate(ranks):
        stage, group = divmod(number // tp, ep)
        whole = joined[stage * tp + number % tp]
        for path, entry in renumbered(index, local, group * numbers_in([index], local)).items():
            if path not in whole:
                whole[path] = entry
            elif not (isinstance(entry, Value) or is_extra_state(path[-1])):
                whole[(*path[:-1], expert_copy(path[-1], group))] = entry
    return joined

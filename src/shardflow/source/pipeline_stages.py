"""A source's pipeline stages, joined into ranks that each span the whole model."""

import re
from collections.abc import Iterator

from shardflow.errors import IncompleteError, RequestError
from shardflow.index.entries import Index, Path, Value
from shardflow.layouts import NAMINGS
from shardflow.layouts.table import stage_copy
from shardflow.wording import count

_VIRTUAL = re.compile(r"model([0-9]{1,6})")
_LAYER = re.compile(r"\.layers\.([0-9]+)\.")


def hides_stages(file: str) -> bool:
    """Whether files such as this are numbered on through the stages."""
    return any(naming.hides_stages and naming.match(file) for naming in NAMINGS)


def count_stages(url: str, file: str, ranks: list[Index]) -> int:
    """Where the names of files such as `file` do not tell: the ranks of one stage hold the same layers."""
    if not hides_stages(file):
        return 1
    layers = [{number for path in rank for number in _LAYER.findall(path[-1])} for rank in ranks]
    tp = next((rank for rank, held in enumerate(layers) if held and not held & layers[0]), 0) or len(ranks)
    if len(ranks) % tp:
        raise IncompleteError(f"{url} has {tp} ranks on its first stage, but {len(ranks)} in all")
    return len(ranks) // tp


def check_stated_tp(url: str, stated: int | None, tp: int, pp: int) -> tuple[str, ...]:
    """Returns warnings. The number of all stages' ranks confirms the files too, so it is let pass."""
    if stated is None or stated == tp:
        return ()
    has = f"{count(tp, 'rank')} on each of {pp} stages" if pp > 1 else count(tp, "rank")
    if stated != tp * pp:
        raise RequestError(f"{url} should have {count(stated, 'rank')} by --source-tp, but has {has}")
    return (f"--source-tp counts the ranks of one stage, and the source has {has}: give --source-tp {tp}",)


def join_stages(file: str, ranks: list[Index], pp: int) -> tuple[list[Index], set[str]]:
    """`ranks` lie stage by stage. Also returns the names given to tensors that an earlier stage has too."""
    if pp == 1:
        return ranks, set()
    local = next(filter(None, (naming.local_layers for naming in NAMINGS if naming.match(file))), None)
    tp, before, copies = len(ranks) // pp, 0, set()
    joined: list[Index] = [{} for _ in range(tp)]
    stages = [ranks[stage * tp : (stage + 1) * tp] for stage in range(pp)]
    for stage, own in _in_order_of_layers(stages) if local else enumerate(stages):
        for whole, index in zip(joined, own, strict=True):
            for path, entry in (renumbered(index, local, before) if local else index).items():
                if path not in whole:
                    whole[path] = entry
                elif not isinstance(entry, Value):
                    copy = (*path[:-1], stage_copy(path[-1], stage))
                    whole[copy] = entry
                    copies.add(".".join(copy))
        before += numbers_in(own, local) if local else 0
    return joined, copies


def virtual_stages(ranks: list[Index]) -> list[int]:
    """With several, a file holds `model0`, `model1` and so on."""
    return sorted({_virtual_stage(path) for index in ranks for path in index})


def _virtual_stage(path: Path) -> int:
    return int(match[1]) if len(path) > 1 and (match := _VIRTUAL.fullmatch(path[0])) else 0


def _in_order_of_layers(stages: list[list[Index]]) -> Iterator[tuple[int, list[Index]]]:
    """The layers run through every stage's first virtual stage, and then through every stage's second."""

    def part(index: Index, number: int) -> Index:
        own = {path: entry for path, entry in index.items() if _virtual_stage(path) == number}
        return {("model", *p[1:]) if _VIRTUAL.fullmatch(p[0]) else p: entry for p, entry in own.items()}

    for number in virtual_stages([index for ranks in stages for index in ranks]):
        yield from ((stage, [part(index, number) for index in ranks]) for stage, ranks in enumerate(stages))


def numbers_in(ranks: list[Index], local: re.Pattern[str]) -> int:
    """How many layers or experts these ranks count, from 0."""
    return max((int(n) for index in ranks for path in index for n in local.findall(path[-1])), default=-1) + 1


def renumbered(index: Index, local: re.Pattern[str], before: int) -> Index:
    def shifted(key: str) -> str:
        return local.sub(lambda number: str(int(number[0]) + before), key)

    return {(*path[:-1], shifted(path[-1])): entry for path, entry in index.items()}

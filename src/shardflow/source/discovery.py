"""Which files make up the checkpoint at a URL. Never decided from what is merely nearby."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats.dcp_reader import DATA_FILE, METADATA, RANK_METADATA
from shardflow.layouts.names import DCP_SHARD, INDEX_SUFFIX, PART, part_names
from shardflow.models.configs import parse_json
from shardflow.source.candidates import (
    RANK_STATE,
    TRANSFORMERS_ORDER,
    Candidate,
    Kind,
    candidates,
    has_placeholder,
    one_form_each,
    stem,
)
from shardflow.source.file_names import is_rank_name, is_state_file, numbered_siblings
from shardflow.source.nesting import is_rank_file
from shardflow.source.pipeline_stages import hides_stages
from shardflow.storage.folder import Folder, is_hidden, is_plain_name
from shardflow.wording import count, number_ranges, some, suggestion

_ByStage = dict[int, dict[int, dict[int, str]]]
"""Files by stage, rank and part, each in order. Expert-parallel ranks count as stages here."""


@dataclass(frozen=True)
class Found:
    name: str
    ranks: list[list[str]]
    """Each rank's files."""
    numbering: tuple[list[int], int] | None = None
    """For files that are named as ranks: their numbers, and how many the names lead one to expect."""
    count_is_certain: bool = True
    kind: Kind = "files"
    """For the other kinds, `ranks` holds the files that make up one index: the ranks', or DCP's metadata."""
    weight_map: dict[str, str] | None = None
    beside: str | None = None
    """The index, or the weightless file beside the ranks."""
    ignored: tuple[str, ...] = ()
    pp: int = 1
    """The stages that the names tell. `ranks` lists one after the other."""
    ep: int = 1
    """Likewise the expert-parallel ranks within each stage."""
    nameless: bool = False
    savers: int | None = None
    """For DCP's safetensors: how many ranks have files."""

    def within(self, folder: str) -> Found:
        """As seen from outside a folder, whose name ends in its slash."""
        return replace(self, ranks=[[folder + name for name in rank] for rank in self.ranks])


def discover(
    folder: Folder,
    files: list[str],
    target: str | None,
    holds_weights: Callable[[str], bool],
    world_of: Callable[[str], int],
    holds_whole_tensors: Callable[[str], bool],
    tp: int | None,
) -> Found:
    """`target` is the name that the user gave in the folder, if any. A stated `tp` asks for the ranks.
    `world_of` tells how many ranks the DTensors in a file were spread over, or 0."""
    everything = candidates(files, zero=target is None)
    if not any(c.label in TRANSFORMERS_ORDER for c in everything) or target is not None:
        if any(c.kind == "shards" and holds_whole_tensors(c.label) for c in everything):
            everything = candidates(files, shards=False, zero=target is None)
        if target is not None or all(c.kind == "files" for c in everything):
            everything = _with_shards_grouped(everything, files, target, world_of)
    chosen = _choose(folder, everything) if target is None else _named(folder, files, everything, target)
    if chosen.kind == "shards":
        return _dcp_shards(folder, chosen, tp, _others(everything, chosen, target))
    if chosen.kind != "files":
        if tp is not None:
            raise RequestError(
                f"{folder.url_of(chosen.label)} records its own mesh, so it takes no --source-tp"
            )
        return _chunks(folder, chosen, _others(everything, chosen, target))
    ranks, placeholder = _ranks_meant(chosen, everything, files, holds_weights, tp)
    if ranks is not None:
        rest = [candidate for candidate in everything if candidate.label != placeholder]
        return _ranks(folder, ranks, files, placeholder, tp, _others(rest, ranks, target))
    if tp not in (None, 1):
        raise RequestError(
            f"{folder.url_of(chosen.label)} has no rank files beside it, but {tp} were asked for"
        )
    ignored = _others(everything, chosen, target)
    if chosen.label.endswith(INDEX_SUFFIX):
        return _parts(folder, chosen, files, ignored)
    return Found(chosen.name, [[chosen.label]], ignored=ignored)


def _ranks_meant(
    chosen: Candidate,
    everything: list[Candidate],
    files: list[str],
    holds_weights: Callable[[str], bool],
    tp: int | None,
) -> tuple[Candidate | None, str | None]:
    """The rank files that the chosen name stands for, if any, and the weightless file beside them."""

    def if_weightless(name: str) -> str | None:
        return name if name in files and not holds_weights(name) else None

    if chosen.sharded:
        return chosen, if_weightless(f"{chosen.name}.pt") if has_placeholder(chosen) else None
    ranks = next((c for c in everything if has_placeholder(c) and c.name == chosen.name), None)
    if ranks is None or chosen.label.endswith((".safetensors", INDEX_SUFFIX)):
        return None, None
    placeholder = if_weightless(chosen.label)
    return ranks if placeholder or tp is not None or chosen.label not in files else None, placeholder


def _with_shards_grouped(
    everything: list[Candidate], files: list[str], target: str | None, world_of: Callable[[str], int]
) -> list[Candidate]:
    """Scripts name their DTensor files as they like. Only a file's content tells rank 1 from step 1."""
    singles = [c.label for c in everything if not c.members and (target or not is_state_file(c.name))]
    grouped = {file for candidate in everything for file in candidate.members.values()}
    first = target or next((label for label in singles if numbered_siblings(label, singles)), None)
    if first is None or first not in files or first in grouped or not (world := world_of(first)):
        return everything
    name, members = numbered_siblings(first, files) or (stem(first), {0: first})
    if len(members) == 1 or (len(members) > world and not is_rank_name(first)):
        return everything
    ranks = Candidate(name, members[min(members)], members, kind="dtensors")
    return [ranks, *(c for c in everything if c.label not in members.values() and not is_state_file(c.name))]


def _chunks(folder: Folder, chosen: Candidate, ignored: tuple[str, ...]) -> Found:
    if chosen.kind == "dcp":
        return Found(chosen.name, [_dcp_metadata(folder.url, chosen.files())], kind="dcp", ignored=ignored)
    if chosen.kind == "zero":
        return Found(chosen.name, [chosen.files()], kind="zero", ignored=ignored, nameless=True)
    numbers = sorted(chosen.members)
    if chosen.stated_count or numbers != list(range(1, len(numbers) + 1)):  # some scripts count from 1
        check_ranks(folder.url_of(chosen.name), numbers, chosen.stated_count or numbers[-1] + 1)
    return Found(chosen.name, [chosen.files()], kind=chosen.kind, ignored=ignored)


def _dcp_shards(folder: Folder, chosen: Candidate, tp: int | None, ignored: tuple[str, ...]) -> Found:
    """Nothing records the ranks or the shapes, so a lost file could pass for a smaller model. Gaps are
    refused here. That no last rank is lost, the user or the model's config must confirm."""
    matches = list(filter(None, map(DCP_SHARD.fullmatch, chosen.files())))
    held = {(int(match["shard"]), int(match["part"])) for match in matches}
    url, parts, ranks = folder.url_of(chosen.name), int(matches[0]["parts"]), {shard - 1 for shard, _ in held}
    if any(not (shard and 0 < part <= parts) for shard, part in held):
        raise RequestError(f"the files of {url} are not numbered as DCP numbers them: {some(chosen.files())}")
    check_ranks(url, sorted(ranks), tp or max(ranks) + 1)
    if len(held) < len(ranks) * parts:
        every = ((rank + 1, part) for rank in sorted(ranks) for part in range(1, parts + 1))
        gaps = itertools.islice((place for place in every if place not in held), 1000)
        raise IncompleteError(
            f"{url} is not complete",
            [
                f"shard-{shard:05}-model-{part:05}-of-{parts:05}.safetensors is missing"
                for shard, part in gaps
            ],
            "If those ranks had nothing to save there, run torch's consolidate_safetensors_files first.",
        )
    found = Found(chosen.name, [chosen.files()], kind="shards", ignored=ignored, savers=len(ranks))
    return replace(found, count_is_certain=tp is not None)


def _dcp_metadata(url: str, files: list[str]) -> list[str]:
    own = {int(match[1]): match[0] for match in map(RANK_METADATA.fullmatch, files) if match}
    if METADATA in files and own:
        raise RequestError(f"{url} holds the metadata of two saves: {METADATA}, and each rank's own")
    if own:
        writers = [int(match[1]) for match in map(DATA_FILE.fullmatch, files) if match]
        check_ranks(url, sorted(own), max([*own, *writers]) + 1, " with metadata")
    elif METADATA not in files:
        advice = "It is written last. If the save has finished, copy the folder again with its hidden files."
        raise IncompleteError(f"{url} has DCP's data files, but no {METADATA}", advice=advice)
    return list(own.values()) or [METADATA]


def _others(everything: list[Candidate], chosen: Candidate, target: str | None) -> tuple[str, ...]:
    return () if target else tuple(file for c in everything if c is not chosen for file in c.files())


def _choose(folder: Folder, everything: list[Candidate]) -> Candidate:
    distinct = one_form_each(everything, lambda name: False)
    if not distinct:
        advice = "Looked for DCP, .safetensors, .pt, .pth, .bin and .ckpt. Name a file to read any other."
        if inner := sorted(name for name in folder.children() if not is_hidden(name)):
            advice += f" Or name a folder in it: {some(inner)}."
        raise RequestError(f"{folder.url} holds no checkpoint", advice=advice)
    if len(distinct) > 1:
        names = [
            c.files()[0]
            if c.kind == "zero"
            else c.label + (f" ({count(len(c.members), 'rank')})" if c.sharded else "")
            for c in distinct
        ]
        raise RequestError(
            f"{folder.url} holds {len(distinct)} checkpoints", names, "Name one of these files."
        )
    return distinct[0]


def _named(folder: Folder, files: list[str], everything: list[Candidate], target: str) -> Candidate:
    for candidate in everything:
        if target == candidate.label or target in candidate.members.values():
            return candidate
    if target in files or any(has_placeholder(c) and f"{c.name}.pt" == target for c in everything):
        return Candidate(stem(target), target)
    raise RequestError(f"{folder.url_of(target)} does not exist{suggestion(target, files)}")


def _ranks(
    folder: Folder,
    ranks: Candidate,
    files: list[str],
    beside: str | None,
    tp: int | None,
    ignored: tuple[str, ...],
) -> Found:
    if tp and ranks.stated_count and tp != ranks.stated_count:
        raise RequestError(f"{folder.url_of(ranks.label)} is one of {ranks.stated_count} ranks, not of {tp}")
    # Optimizer files show ranks that must exist. They cannot show that there are no more.
    states = [int(m["rank"]) for m in map(RANK_STATE.fullmatch, files) if m and m["name"] == ranks.name]
    stated = ranks.stated_count or tp
    url, stages = folder.url if ranks.nameless else folder.url_of(ranks.name), _by_stage(ranks)
    expected = stated or max([*(rank for _, _, rank, _ in ranks.places), *states]) + 1
    if tp and hides_stages(ranks.label):  # any number of whole stages, which only the keys can tell apart
        expected = tp * (max(rank for _, _, rank, _ in ranks.places) // tp + 1)
    _check_expert_ranks(url, ranks, expected)
    _check_stages(folder, url, stages, expected)
    ep = _expert_ranks(ranks)
    members = [list(parts.values()) for held in stages.values() for parts in held.values()]
    found = Found(ranks.name, members, (list(stages[0]), expected), count_is_certain=stated is not None)
    return replace(
        found, beside=beside, ignored=ignored, pp=len(stages) // ep, ep=ep, nameless=ranks.nameless
    )


def _expert_ranks(ranks: Candidate) -> int:
    return max(expert for _, expert, _, _ in ranks.places) + 1


def _check_expert_ranks(url: str, ranks: Candidate, tp: int) -> None:
    """Where experts are cut otherwise than attention, each group of Megatron's has only some of the ranks."""
    places = [(stage, expert, rank) for stage, expert, rank, _ in ranks.places]
    by_stage = _expert_ranks(ranks) == 1
    is_diagonal = all((stage if by_stage else expert) % tp == rank for stage, expert, rank in places)
    if tp > 1 and is_diagonal and is_rank_file(ranks.label) and len(places) >= tp:
        raise RequestError(
            f"{url} has one rank of each expert-parallel group",
            advice="Experts with a tensor-parallel size of their own are read only from torch_dist.",
        )
    if (ep := _expert_ranks(ranks)) > 1:
        for stage in range(max(places)[0] + 1):
            present = sorted({expert for at, expert, _ in places if at == stage})
            check_ranks(url, present or [0], ep, f" of expert parallelism on stage {stage}")
            for group in present:
                held = [rank for *at, rank in places if at == [stage, group]]
                check_ranks(url, held, tp, f" on stage {stage} and expert-parallel rank {group}")


def _check_stages(folder: Folder, url: str, stages: _ByStage, tp: int) -> None:
    """No stage and no part may be missing, nor a rank on any of several stages."""
    if (pp := max(stages) + 1) > 1:
        if missing := set(range(pp)) - set(stages):
            raise IncompleteError(f"{url} should have {pp} stages, but lacks stage {number_ranges(missing)}")
        for stage, held in stages.items():
            check_ranks(url, list(held), tp, f" on stage {stage}")
    for parts in (parts for held in stages.values() for parts in held.values()):
        if missing := set(range(max(parts))) - set(parts):
            last = folder.url_of(parts[max(parts)])
            raise IncompleteError(f"{last} lacks part {number_ranges(missing)} before it")


def _by_stage(ranks: Candidate) -> _ByStage:
    stages: _ByStage = {}
    ep = _expert_ranks(ranks)
    for (stage, expert, rank, part), file in sorted(ranks.places.items()):
        stages.setdefault(stage * ep + expert, {}).setdefault(rank, {})[part] = file
    return stages


def check_ranks(url: str, present: list[int], expected: int, witness: str = "") -> None:
    expected, problems = min(expected, 1 << 20), []
    for numbers, fault in (
        (set(range(expected)) - set(present), "missing"),
        (set(present) - set(range(expected)), "one too many" if len(present) == expected + 1 else "too many"),
    ):
        if numbers:
            subject = "rank {} is" if len(numbers) == 1 else "ranks {} are"
            problems.append(f"{subject.format(number_ranges(numbers))} {fault}")
    if problems:
        raise (RequestError if max(present) >= expected else IncompleteError)(
            f"{url} should have {count(expected, 'rank')}{witness}, but has {len(present)}", problems
        )


def _parts(folder: Folder, chosen: Candidate, files: list[str], ignored: tuple[str, ...]) -> Found:
    url, weight_map = folder.url_of(chosen.label), None
    if chosen.label in files:
        weight_map = parse_json(folder.open(chosen.label).read(), url).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise RequestError(f"{url} has no weight_map")
        if not all(isinstance(file, str) and is_plain_name(file) for file in weight_map.values()):
            raise RequestError(f"{url} names files outside its folder")
        parts = sorted(set(weight_map.values()))
    else:
        totals = {int(match["parts"]) for match in map(PART.fullmatch, chosen.files()) if match}
        if len(totals) > 1:
            raise RequestError(
                f"{url} is missing, and parts of several saves lie here: {some(chosen.files())}"
            )
        parts = part_names(chosen.label.removesuffix(INDEX_SUFFIX), totals.pop())
        if stray := sorted(set(chosen.files()) - set(parts)):
            raise RequestError(f"{url} is missing, and only it could tell whether {some(stray)} belongs")
    if missing := [f"{part} is missing" for part in parts if part not in files]:
        raise IncompleteError(f"{folder.url_of(chosen.name)} is not complete", missing)
    left = sorted({*ignored, *chosen.members.values()} - set(parts))
    index = chosen.label if weight_map else None
    return Found(chosen.name, [parts], weight_map=weight_map, beside=index, ignored=tuple(left))

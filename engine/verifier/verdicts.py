"""The verifier's two questions: is the source at one with itself, and do these files hold exactly it?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from shardflow.checksums import checksum_problems, presence_problems
from shardflow.errors import RequestError, RottenError, VerificationError
from shardflow.formats import read_index
from shardflow.index import Index, Rank, Stored
from shardflow.keymap import KeyMap
from shardflow.manifest import FileRecord, Findings
from shardflow.progress import Progress, Silent
from shardflow.recipe import Recipe
from shardflow.source import Source
from shardflow.storage.folder import File, Folder, each_file
from shardflow.verifier.blocks import Side
from shardflow.verifier.comparison import Walk
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.tally import Tally
from shardflow.wording import Problem
from shardflow.workspace import choose_device

_DRIFT_ADVICE = "Copies must be equal. --replicas first takes rank 0's, and --replicas mean averages floats."
_DIRT_ADVICE = (
    "Merging would lose those rows. To keep them, give --model a config whose vocab_size covers them."
)


def check_source(url: str, keymap: KeyMap, memory: int, device: torch.device) -> None:
    """Copies and padding are small, so their faults can be found before anything is written."""
    _judge_source(url, keymap, _look_over(Side(keymap.source, keymap.ranks), memory, device))


def source_faults(source: Side, memory: int, device: torch.device) -> list[tuple[str, str]]:
    """By key, its copies that differ and its padding that is not zero."""
    tally = _look_over(source, memory, device)
    return _drift(tally) + _dirt(tally)


def _look_over(source: Side, memory: int, device: torch.device) -> Tally:
    tally = Tally()
    if len(source.ranks) > 1:
        Walk(source, None, "exact", {}, tally).run(memory, device, lambda done: None)
    return tally


def _drift(tally: Tally) -> list[tuple[str, str]]:
    return [
        (key, f"rank {rank} differs from rank 0 in {difference}")
        for (key, rank), difference in sorted(tally.source_drift.items())
    ]


def _dirt(tally: Tally) -> list[tuple[str, str]]:
    return [
        (key, f"the padding on rank {rank} is not zero in {difference}")
        for (key, rank), difference in sorted(tally.source_dirty.items())
    ]


def _judge_source(url: str, keymap: KeyMap, tally: Tally) -> None:
    def settled(key: str) -> bool:
        return keymap.replicas == "first" or (
            keymap.replicas == "mean" and keymap.ranks[0][key].dtype.castable
        )

    drift, dirt = [(key, fault) for key, fault in _drift(tally) if not settled(key)], _dirt(tally)
    if drift or dirt:
        advice = [text for text, found in ((_DRIFT_ADVICE, drift), (_DIRT_ADVICE, dirt)) if found]
        raise RequestError(f"cannot merge the ranks of {url}", drift + dirt, "\n".join(advice))


def check_release(
    folder: Folder,
    records: Sequence[FileRecord],
    source: Source,
    keymap: KeyMap,
    recipe: Recipe,
    progress: Progress,
) -> Findings:
    """Raises VerificationError unless every byte of every file is accounted for."""
    headline = f"the output does not match {source.url}"
    problems = checksum_problems(folder, [r for r in records if r.role != "weights"], recipe.memory, Silent())
    weights = [record for record in records if record.role == "weights"]
    problems += presence_problems(folder.files(), weights, sizes=False)
    if problems:
        raise VerificationError(headline, problems)

    names = [record.name for record in weights]
    files = dict(zip(weights, each_file(folder, folder.open, names), strict=True))
    by_name = {file.name: file for file in files.values()}
    indexes = dict(zip(files.values(), each_file(folder, lambda n: _index(by_name[n]), names), strict=True))
    ranks = [[files[record] for record in weights if record.rank == rank] for rank in range(keymap.target.tp)]
    output = Side(
        keymap.target, [_tensors({file: indexes[file] for file in rank}, problems) for rank in ranks]
    )
    for rank, tensors in zip(ranks, output.ranks, strict=True) if not problems else ():
        problems += _structure(output, rank, tensors)
    if problems:
        raise VerificationError(headline, problems)

    with source.pinned():
        checksums = {file: record.checksum or "" for record, file in files.items()}
        tally, problems = _compare(source, keymap, output, checksums, recipe, progress)
        if problems:
            raise VerificationError(headline, problems)
    return Findings(
        tensors=len(keymap.target.rows),
        bytes=tally.bytes,
        non_finite=dict(sorted(tally.non_finite.items())),
        differing_replicas=tuple(sorted({key for key, _ in tally.source_drift})),
    )


def _compare(
    source: Source,
    keymap: KeyMap,
    output: Side,
    checksums: Mapping[File, str],
    recipe: Recipe,
    progress: Progress,
) -> tuple[Tally, list[Problem]]:
    original, tally = Side(keymap.source, keymap.ranks), Tally()
    ledgers = {original: Ledger(original.ranks, source.checksums), output: Ledger(output.ranks, checksums)}
    total = sum(tensor.nbytes for rank in output.ranks for tensor in rank.values())
    Walk(original, output, keymap.replicas, ledgers, tally).run(
        recipe.memory, choose_device(recipe.device), lambda done: progress.advance("verify", done, total)
    )

    def alive() -> None:
        progress.advance("verify", total, total)

    buffer = memoryview(bytearray(min(recipe.memory // 4, (32 if source.files[0].remote else 4) << 20)))
    _judge_source(source.url, keymap, tally)
    if rot := list(ledgers[original].problems(buffer, alive)):
        edited = " If it was edited on purpose, remove its manifest." if source.checksums else ""
        raise RottenError(
            f"{source.url} has changed since it was saved", rot, f"Restore it from a good copy.{edited}"
        )
    problems: list[Problem] = [
        (key, f"{output.ranks[rank][key].file.name} {fault} in {difference}")
        for kind, fault in (
            (tally.wrong, "differs from the source"),
            (tally.dirty, "has padding that is not zero"),
        )
        for (key, rank), difference in sorted(kind.items())
    ]
    if tally.bytes != total:
        problems.append(f"compared {tally.bytes} bytes, but the files hold {total}")
    return tally, problems or list(ledgers[output].problems(buffer, alive))


def _index(file: File) -> Index | str:
    """Or why the file has none."""
    try:
        return read_index(file)[1]
    except RequestError as error:
        return error.headline


def _tensors(indexes: Mapping[File, Index | str], problems: list[Problem]) -> Rank:
    tensors: Rank = {}
    for file, index in indexes.items():
        if isinstance(index, str):
            problems.append(index)
            continue
        for path, entry in index.items():
            key = ".".join(path)
            if isinstance(entry, Stored) and len(path) == 1 and key not in tensors:
                tensors[key] = entry
            else:
                problems.append((key, f"should not be in {file.name}"))
    return tensors


def _structure(output: Side, files: Sequence[File], tensors: Rank) -> list[Problem]:
    rows = {row.key: row for row in output.arrangement.rows}
    problems: list[Problem] = [
        (key, f"should not be in {t.file.name}") for key, t in tensors.items() if key not in rows
    ]
    for key, row in rows.items():
        dtype, shape = output.arrangement.weights[row.parts[0]].dtype, output.expected_shape(row)
        if (tensor := tensors.get(key)) is None:
            problems.append((key, f"missing from {files[0].name if len(files) == 1 else 'every part'}"))
        elif (tensor.dtype, tensor.shape) != (dtype, shape):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            problems.append((key, f"expected {dtype} {list(shape)} in {tensor.file.name}, found {found}"))
    return problems

"""What a consumer goes by to find a value, and the comparison does not: file names and the index."""

import json
from collections.abc import Iterator, Mapping, Sequence

from shardflow.layouts import RANK_PATTERNS
from shardflow.layouts.names import GENERIC_RANK, INDEX_SUFFIX
from shardflow.schema.manifest import FileRecord
from shardflow.verifier.checkpoint import Checkpoint
from shardflow.verifier.survey import Opener, OutputFile
from shardflow.wording import Problem


def lookup_problems(
    opener: Opener,
    records: Sequence[FileRecord],
    files: Mapping[str, OutputFile],
    operands: Sequence[Checkpoint],
    output: Checkpoint,
) -> list[Problem]:
    return [
        *(problem for source in operands for problem in _source_rank_problems(source)),
        *_name_problems(records, output),
        *_index_problems(
            opener, records, {n: f for n, f in files.items() if n not in output.arrangement.files}
        ),
    ]


def _source_rank_problems(source: Checkpoint) -> Iterator[Problem]:
    """The writer is given the same list of ranks, so its order is held against the files' own names."""
    ranks = len(source.ranks)
    for rank, tensors in enumerate(source.ranks if ranks > 1 else ()):
        for path in dict.fromkeys(tensor.file.name for tensor in tensors.values()):
            # The number stands in the file's name or in its folder's, and may count on through the stages.
            names = ["/".join(path.split("/")[-depth:]) for depth in (1, 2)]
            matches = filter(None, (pattern.fullmatch(name) for name in names for pattern in RANK_PATTERNS))
            if (match := next(matches, None)) is None or int(match["rank"]) % ranks != rank:
                yield f"{path} was read as the source's rank {rank}, but is not named for it"


def _name_problems(records: Sequence[FileRecord], output: Checkpoint) -> Iterator[Problem]:
    """The comparison takes a file's rank from its record, and a consumer from its name."""
    form, naming = output.arrangement.form, output.arrangement.layout.naming
    groups = form.ep if output.arrangement.layout.table.ep_adds_ranks else 1
    if form.chunked or form.tp == form.pp == groups == 1:
        return
    for record in records:
        match = naming.match(record.name) or GENERIC_RANK.fullmatch(record.name)
        if record.role == "weights" and match:
            # A lone number after the rank's is the stage's or the expert-parallel rank's.
            stage, expert = (match.groupdict().get(axis) for axis in ("stage", "expert"))
            group = int(stage) * groups + int(expert) if stage and expert else int(stage or 0)
            named = group * form.tp + int(match["rank"])
            if named != record.rank:
                yield f"{record.name} is named for rank {named}, but holds rank {record.rank}"


def _index_problems(
    opener: Opener, records: Sequence[FileRecord], files: Mapping[str, OutputFile]
) -> Iterator[Problem]:
    """Only a model on one rank has an index of its parts."""
    for record in records:
        if record.role != "index" or not record.name.endswith(INDEX_SUFFIX):
            continue
        items = [(name, item) for name, file in files.items() for item in file.map.items]
        expected = {
            "metadata": {"total_size": sum(item.stop - item.start for _, item in items)},
            "weight_map": {item.key: name for name, item in items},
        }
        try:
            is_right = json.loads(opener(record.name).read()) == expected
        except (ValueError, RecursionError):
            is_right = False
        if not is_right:
            yield f"{record.name} does not describe the parts as they are"

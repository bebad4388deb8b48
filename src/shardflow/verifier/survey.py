"""Opening output files as any source would be opened, and holding their keys against the key map."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardflow.errors import RequestError
from shardflow.formats import dcp_reader, read_index, torch_reader
from shardflow.index.chunks import Chunked
from shardflow.index.dtypes import DType
from shardflow.index.entries import Index, Unreadable, Value
from shardflow.index.stored import Storage, Stored
from shardflow.index.tensors import OnDisk, locate_all
from shardflow.layouts.names import Envelope
from shardflow.schema.manifest import FileRecord
from shardflow.storage.folder import File, Folder, each_file
from shardflow.verifier.addressing import Box, Indices, byte_count, full_box, is_row_major
from shardflow.verifier.checkpoint import Checkpoint
from shardflow.verifier.file_maps import FileMap, Item
from shardflow.verifier.nested_files import ROOT, unnested
from shardflow.verifier.outlines import OutlineFile
from shardflow.wording import Problem

Opener = Callable[[str], File]
_Tensors = dict[str, OnDisk]


@dataclass(frozen=True)
class OutputFile:
    rank: int
    """Within its stage."""
    map: FileMap
    crcs: Sequence[int]
    """What it records for each item that has a CRC. Empty if none has."""


@dataclass(frozen=True)
class _Expected:
    key: str
    """In the key map, where it is unique over all stages."""
    dtype: DType
    shape: Indices


def survey(
    folder: Folder, opener: Opener, records: Sequence[FileRecord], output: Checkpoint
) -> tuple[dict[str, OutputFile], list[Problem]]:
    """The weight files by name, and all that is wrong with their structure.

    Only a few ranks' indexes are held at a time, and ranks that have the same outlines are opened once."""
    return _Survey(folder, opener, records, output).run()


class _Survey:
    def __init__(
        self, folder: Folder, opener: Opener, records: Sequence[FileRecord], output: Checkpoint
    ) -> None:
        self._folder, self._open, self._output = folder, opener, output
        self._weights = [record for record in records if record.role == "weights"]
        metadata = output.arrangement.folder + dcp_reader.METADATA
        self._metadata = metadata if any(record.name == metadata for record in records) else None
        form, table = output.arrangement.form, output.arrangement.layout.table
        self._stages = 1 if form.chunked else form.pp * (form.ep if table.ep_adds_ranks else 1)
        self._expected = [_expected_tensors(output, stage, self._stages) for stage in range(self._stages)]
        self._uneven_rows = [row for row in output.arrangement.rows if row.may_be_uneven]
        self._maps: list[FileMap] = []
        self._last: tuple[object, list[OutputFile]] = None, []
        """A sound rank's files, by their stage, their outlines and the shapes of their uneven cuts."""

    def run(self) -> tuple[dict[str, OutputFile], list[Problem]]:
        files: dict[str, OutputFile] = {}
        problems: list[Problem] = []
        ranks = range(len(self._output.ranks) * self._stages)
        for own, faults in each_file(self._open(self._weights[0].name), self._rank, ranks):
            files |= own
            problems += faults
        return files, problems

    def _rank(self, number: int) -> tuple[dict[str, OutputFile], list[Problem]]:
        stage, rank = divmod(number, len(self._output.ranks))
        names = [record.name for record in self._weights if self._metadata or record.rank == number]
        files = list(map(self._open, names))
        uneven = {row.key: self._output.expected_shape(row, rank) for row in self._uneven_rows}
        contents = stage, uneven, [file.outline if isinstance(file, OutlineFile) else file for file in files]
        if (last := self._last)[0] == contents:
            return {name: replace(file, rank=rank) for name, file in zip(names, last[1], strict=True)}, []

        if self._metadata:
            indexes = {self._metadata: self._chunked_index(self._metadata, files)}
        else:
            indexes = dict(zip(names, each_file(files[0], self._index, files) if files else [], strict=True))
        problems: list[Problem] = []
        naming = self._output.arrangement.layout.naming
        for name, index in indexes.items():
            if name in self._output.arrangement.files and not isinstance(index, str):
                indexes[name] = unnested(name, index, self._output.arrangement.files[name], problems)
            elif naming.envelope and naming.match(name) and not isinstance(index, str):
                indexes[name] = _unwrapped(name, index, naming.envelope, problems)
        problems += [f"{name} is missing" for name in self._output.arrangement.files if name not in indexes]
        tensors = _tensors(indexes, problems)
        expected = {
            name: replace(each, shape=uneven[each.key]) if each.key in uneven else each
            for name, each in self._expected[stage].items()
        }
        where = next(iter(indexes)) if len(indexes) == 1 else "its parts"
        if problems := problems or _key_problems(tensors, expected, where):
            return {}, problems
        held = _by_file({expected[name].key: tensor for name, tensor in tensors.items()}, files, problems)
        found = [self._mapped(file, rank, held[file], problems) for file in files]
        if not problems:
            self._last = contents, found
        return dict(zip(names, found, strict=True)), problems

    def _index(self, file: File) -> Index | str:
        """Or why the file has none."""
        try:
            if file.name in self._output.arrangement.files:
                return torch_reader.read(file, within=ROOT)[0]
            return read_index(file)[1]
        except RequestError as error:
            return error.headline

    def _chunked_index(self, metadata: str, files: Sequence[File]) -> Index | str:
        opened = {file.name: file for file in files}
        try:
            used, index = dcp_reader.read(
                self._folder, [metadata], lambda name: opened.get(name) or self._open(name)
            )
            locate_all(index.values())
        except RequestError as error:
            return "; ".join([error.headline, *error.problems])
        if set(used) != set(files):
            return "its metadata names other files than its manifest does"
        return index

    def _mapped(
        self, file: File, rank: int, held: list[tuple[Item, Storage | None]], problems: list[Problem]
    ) -> OutputFile:
        held.sort(key=lambda each: (each[0].start, each[0].stop))
        items = tuple(item for item, _ in held)
        problems += [
            (later.key, f"shares its bytes in {file.name} with {earlier.key}")
            for earlier, later in itertools.pairwise(items)
            if later.start < earlier.stop
        ]
        found = FileMap(file.size, items)
        if (same := next(filter(found.is_like, self._maps), None)) is None:
            self._maps.append(same := found)
        crcs = (storage.crc or 0 if storage else 0 for _, storage in held) if found.records_crcs else ()
        return OutputFile(rank, same, array("I", crcs))


def _unwrapped(name: str, index: Index, envelope: Envelope, problems: list[Problem]) -> Index:
    inner = {path[1:]: entry for path, entry in index.items() if path[:-1] == (envelope.container,)}
    beside = {
        ".".join(path): entry.content if isinstance(entry, Value) and entry.plain else entry
        for path, entry in index.items()
        if path[:-1] != (envelope.container,)
    }
    if beside != envelope.beside:
        problems.append(f"{name} should hold only {envelope.container} and {dict(envelope.beside)}")
    return inner


def _tensors(indexes: Mapping[str, Index | str], problems: list[Problem]) -> _Tensors:
    tensors: _Tensors = {}
    for name, index in indexes.items():
        if isinstance(index, str):
            problems.append(index)
            continue
        may_nest = name.endswith(dcp_reader.METADATA)
        for path, entry in index.items():
            key = ".".join(path)
            tensor = entry.stored if isinstance(entry, Value) else entry
            if isinstance(tensor, Stored | Chunked) and (may_nest or len(path) == 1) and key not in tensors:
                tensors[key] = tensor
            elif isinstance(entry, Unreadable):
                problems.append((key, entry.reason))
            else:
                problems.append((key, f"should not be in {name}"))
    return tensors


def _by_file(
    tensors: _Tensors, files: Sequence[File], problems: list[Problem]
) -> dict[File, list[tuple[Item, Storage | None]]]:
    held: dict[File, list[tuple[Item, Storage | None]]] = {file: [] for file in files}
    for key, tensor in tensors.items():
        for box, stored in _chunks(tensor):
            size, storage = byte_count(stored), stored.storage
            is_alone = storage is None or (storage.offset, storage.size) == (stored.offset, size)
            # The containers' readers and writers get their strides from one function. Wrong ones would be
            # read back as they were meant, so they are held against the rule itself.
            if not is_row_major(stored):
                problems.append((key, f"{stored.file.name} does not hold it in row-major order"))
            elif stored.file not in held or not is_alone or stored.offset % stored.dtype.size:
                problems.append(
                    (key, f"{stored.file.name} does not hold it aligned, uncompressed and by itself")
                )
            else:
                item = Item(stored.offset, stored.offset + size, key, stored.dtype, box, storage is not None)
                held[stored.file].append((item, storage))
    return held


def _chunks(tensor: OnDisk) -> Iterator[tuple[Box, Stored]]:
    if isinstance(tensor, Stored):
        yield full_box(tensor.shape), tensor
    else:
        yield from ((chunk.box, chunk.stored) for chunk in tensor.chunks)


def _expected_tensors(output: Checkpoint, stage: int, stages: int) -> dict[str, _Expected]:
    """What the first rank of a pipeline stage must hold, by its name in the files."""
    arrangement, expected = output.arrangement, {}
    for row in arrangement.rows:
        if stages == 1 or list(row.stages) == [stage]:
            dtype = arrangement.weights[row.parts[0]].dtype
            expected[row.key_in_file] = _Expected(row.key, dtype, output.expected_shape(row, 0))
    for constant in arrangement.constants:
        if stages == 1 or constant.stage == stage:
            expected[constant.key] = _Expected(constant.key, constant.dtype, constant.shape)
    return expected


def _key_problems(tensors: _Tensors, expected: Mapping[str, _Expected], where: str) -> list[Problem]:
    problems: list[Problem] = [
        (name, f"should not be in {where}") for name in tensors if name not in expected
    ]
    for name, wanted in expected.items():
        if (tensor := tensors.get(name)) is None:
            problems.append((name, f"missing from {where}"))
        elif (tensor.dtype, tensor.shape) != (wanted.dtype, wanted.shape):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            problems.append((name, f"expected {wanted.dtype} {list(wanted.shape)} in {where}, found {found}"))
    return problems

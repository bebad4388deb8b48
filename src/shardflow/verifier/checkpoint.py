"""Finding a block of a canonical tensor on the ranks, and what a block of a rank's tensor holds.

The table's rows are read as plain data. What follows from them is worked out here, from the element towards
its rank, where the planner goes from a rank to its elements.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardflow.index.chunks import Chunked
from shardflow.index.entries import Rank
from shardflow.index.tensors import OnDisk, on_disk, stored_parts
from shardflow.layouts.table import Padding, Row
from shardflow.mapping.keymap import Arrangement
from shardflow.runtime.arrays import Array
from shardflow.storage.folder import File, read_ranges
from shardflow.verifier.addressing import Box, ChunkTable, Indices, StoredBlock, block_of, byte_count
from shardflow.verifier.derived import DerivedBlock, derived_block
from shardflow.verifier.rotary import RowRun, of_canonical_rows, of_stored_rows

_TO_DERIVE = 24


@dataclass(frozen=True, slots=True)
class Place:
    """Where one rank holds a box of a canonical tensor."""

    rank: int
    row: Row
    part: str
    box: Box
    """In the canonical tensor. Past its end lies padding."""
    stored_box: Box
    """In the rank's tensor."""
    rotary_head: int | None
    """The rows of a head, where the box has whole heads whose rotary partners are stored side by side."""
    skips_rows: bool
    """It lies in one half of such a head, and so is every second row of the stored box."""
    original: int
    """The first rank that holds the same."""
    is_copy: bool
    """The places that are no copies cover the canonical tensor exactly once."""

    def unpack(self, batch: Array) -> Array:
        """From the stored box's axes and row order to the canonical ones, behind the batch's own axis."""
        if self.row.outer:
            batch = batch[:, 0]
        if self.row.stack:
            batch = batch[:, 0]
        if self.row.transposed and batch.ndim > 2:
            batch = batch.swapaxes(1, 2)
        if self.skips_rows:
            batch = batch[:, ::2]
        if self.rotary_head:
            pairs = batch.reshape(len(batch), -1, self.rotary_head // 2, 2, *batch.shape[2:])
            batch = pairs.swapaxes(2, 3).reshape(batch.shape)
        return batch


@dataclass(frozen=True, slots=True)
class Piece:
    """What a rank holds at a place."""

    place: Place
    stored: StoredBlock | DerivedBlock


@dataclass(frozen=True)
class _Placement:
    """Where one key holds a canonical tensor."""

    row: Row
    slab: int
    """Its number among all slabs of a stacked key."""
    fused: tuple[str, ...]
    """The canonical tensors that lie side by side in that slab."""
    position: int
    """Among those."""
    is_copy: bool
    """An earlier key holds it too."""

    @property
    def rotary_head(self) -> int | None:
        reordered = self.fused[: self.row.ordered]
        return self.row.order.period if self.row.order and self.fused[self.position] in reordered else None


@dataclass(frozen=True)
class _Segment:
    """A range of a canonical axis that lies in one piece on a rank."""

    rank: int
    slab: int
    """On the leading axis of that rank's tensor, if it is a stack."""
    start: int
    stop: int
    stored_at: int
    original: int


def fused_axis(row: Row) -> int:
    """The canonical axis along which a row's parts lie side by side, and are split if they are."""
    return row.along if row.split is None else row.split


class Checkpoint:
    """The ranks of the source or of the output, with the table that says what they hold."""

    def __init__(self, arrangement: Arrangement, ranks: Sequence[Rank]) -> None:
        self.arrangement, self.ranks = arrangement, ranks
        self._chunk_tables: dict[Chunked, ChunkTable] = {}
        self._placements: dict[str, list[_Placement]] = defaultdict(list)
        for row in arrangement.rows:
            for slab, fused in enumerate(_slabs(row)):
                for position, part in enumerate(fused):
                    placement = _Placement(row, slab, fused, position, part in self._placements)
                    self._placements[part].append(placement)

    def copies(self, part: str) -> int:
        """How often each of its elements is stored."""
        return sum(self._holders(placement.row, part) for placement in self._placements[part])

    def home(self, part: str) -> tuple[Row, int]:
        """The first key that holds it, and its number among that key's parts."""
        first = self._placements[part][0]
        return first.row, first.slab * len(first.fused) + first.position

    def is_derived(self, part: str) -> bool:
        key = self._placements[part][0].row.key
        return any(not isinstance(rank[key], OnDisk) for rank in self.ranks)

    def working_bytes(self, part: str) -> int:
        """For each element, beside its own: to join it from chunks, or to derive it."""
        tensor = self.ranks[0][self._placements[part][0].row.key]
        is_joined = isinstance(tensor, Chunked) and tensor.pieces > 1
        return _TO_DERIVE if self.is_derived(part) else tensor.dtype.size * is_joined

    def rows_together(self, part: str) -> int:
        """A block begins and ends at a multiple of so many rows, so that it holds whole heads."""
        order = self._placements[part][0].row.order
        return order.period if order else 1

    def expected_shape(self, row: Row, rank: int) -> Indices:
        """What a rank of an output must hold under this key."""
        parts, axis = next(_slabs(row)), fused_axis(row)
        shape = list(self._shape(parts[0]))
        if row.may_be_uneven:
            fused = sum(self._length(row, part) for part in parts)
            most = self._largest_share(fused)
            shape[axis] = max(0, min(most, fused - rank * most))
        elif row.dealt and shape:
            shape[axis] = sum(self._length(row, part) for part in parts)
        elif shape:
            on_all_ranks = 0
            for part in parts:
                length = self._shape(part)[axis]
                if row.padding:
                    length = self._padded(length, row.padding)
                on_all_ranks += length * self._holders(row, part)
            shape[axis] = on_all_ranks // len(self.ranks)
        if row.transposed:
            shape.reverse()
        if row.outer:
            return row.outer, row.stack // row.outer, *shape
        return (self._slabs_per_rank(row), *shape) if row.stack else tuple(shape)

    def padding(self, part: str) -> Box | None:
        """The box past the canonical tensor's end that the last ranks hold, if it must be zero."""
        rows = [placement.row for placement in self._placements[part]]
        padded = [row for row in rows if row.padding and not row.padding.trained]
        if not padded:
            return None
        shape, axis = self._shape(part), fused_axis(padded[0])
        box = [(0, length) for length in shape]
        box[axis] = shape[axis], max(self._length(row, part) for row in padded)
        return tuple(box) if box[axis][1] > shape[axis] else None

    def pieces(self, part: str, box: Box, copies: bool = True) -> list[Piece]:
        """Key by key, and in the order of the split. Without `copies`, they cover the box exactly once."""
        pieces = []
        for placement in self._placements[part][: None if copies else 1]:
            axis = fused_axis(placement.row)
            for segment in self._segments(placement, range(len(self.ranks))):
                if (copies or segment.rank == segment.original) and (
                    own := _clipped(box, axis, segment)
                ) is not None:
                    places = _places(placement, segment, own, of_canonical_rows)
                    pieces += [Piece(place, self._block(place)) for place in places]
        return pieces

    def places_in(self, rank: int, row: Row, stored_box: Box) -> Iterator[Place]:
        """The other way round: what a box of one rank's tensor holds. The places cover it exactly once."""
        (slabs, inner), axis = _slabs_in(row, stored_box), fused_axis(row)
        on_earlier_ranks = rank * self._slabs_per_rank(row) if row.dealt else 0
        inner = inner[::-1] if row.transposed else inner
        for slab in (on_earlier_ranks + index for index in slabs):
            for position, part in enumerate(_slab(row, slab)):
                placement = next(
                    each
                    for each in self._placements[part]
                    if each.row is row and (each.slab, each.position) == (slab, position)
                )
                for segment in self._segments(placement, range(rank, rank + 1)):
                    box = _clipped(_moved(inner, axis, segment.start - segment.stored_at), axis, segment)
                    for side in () if box is None else _parted(box, axis, self._shape(part)):
                        yield from _places(placement, segment, side, of_stored_rows)

    def wrong_constants(self) -> list[tuple[str, str]]:
        """The entries that should be the same in every model, and are not."""
        entries = [
            (constant, on_disk(rank[constant.key])[0], bytearray(len(constant.data)))
            for constant in self.arrangement.constants
            for rank in self.ranks
        ]
        read_ranges(request for _, tensor, data in entries for request in _in_order(tensor, memoryview(data)))
        return [
            (constant.key, f"is not {constant.meaning}")
            for constant, tensor, data in entries
            if tensor.dtype != constant.dtype or byte_count(tensor) != len(data) or data != constant.data
        ]

    def _block(self, place: Place) -> StoredBlock | DerivedBlock:
        tensor = self.ranks[place.rank][place.row.key]
        if isinstance(tensor, OnDisk):
            return self._stored_block(tensor, place.stored_box)
        return derived_block(tensor, place.stored_box, self._stored_block)

    def _stored_block(self, tensor: OnDisk, box: Box) -> StoredBlock:
        if not isinstance(tensor, Chunked):
            return block_of(tensor, box)
        if tensor not in self._chunk_tables:
            self._chunk_tables[tensor] = ChunkTable(tensor)
        return self._chunk_tables[tensor].block_of(box)

    def _shape(self, part: str) -> Indices:
        return self.arrangement.weights[part].shape

    def _length(self, row: Row, part: str) -> int:
        """Along the fused axis, with the padding. A scalar counts as one element."""
        shape = self._shape(part)
        return row.length or (shape[fused_axis(row)] if shape else 1)

    def _padded(self, length: int, padding: Padding) -> int:
        """The least length from this one on that the consumer accepts. A source's may be any."""
        form = self.arrangement.form
        if form.chunked and padding.multiple == 1:
            return length
        length += -length % padding.multiple
        if padding.per_rank == "never" or (padding.per_rank == "if uneven" and length % form.tp == 0):
            return length
        while length // padding.multiple % form.tp:
            length += padding.multiple
        return length

    def _holders(self, row: Row, part: str) -> int:
        """How many ranks hold each element."""
        ranks = len(self.ranks)
        if row.split is None:
            return 1 if row.dealt else ranks
        axis = self.arrangement.weights[part].axes[row.split]
        return ranks // axis.count if row.repeats and axis.shared and ranks > axis.count else 1

    def _slabs_per_rank(self, row: Row) -> int:
        return row.stack // len(self.ranks) if row.dealt else row.stack

    def _largest_share(self, length: int) -> int:
        """Of an axis that is cut without padding."""
        share, spare = divmod(length, len(self.ranks))
        return share + 1 if spare else share

    def _segments(self, placement: _Placement, ranks: range) -> Iterator[_Segment]:
        row = placement.row
        if row.dealt:
            segments = self._dealt_segments(placement)
        elif row.groups or row.may_be_uneven:
            segments = self._grouped_segments(placement, row.groups or 1)
        else:
            return self._split_segments(placement, ranks)
        return (each for each in segments if each.rank in ranks)

    def _dealt_segments(self, placement: _Placement) -> Iterator[_Segment]:
        """One rank holds all of it."""
        lengths = [self._length(placement.row, part) for part in placement.fused]
        rank, slab = divmod(placement.slab, self._slabs_per_rank(placement.row))
        yield _Segment(rank, slab, 0, lengths[placement.position], sum(lengths[: placement.position]), rank)

    def _split_segments(self, placement: _Placement, ranks: range) -> Iterator[_Segment]:
        """Each part is split by itself, and a rank holds its shares one after the other."""
        row, world = placement.row, len(self.ranks)
        shares = [self._length(row, part) * self._holders(row, part) // world for part in placement.fused]
        share, stored_at = shares[placement.position], sum(shares[: placement.position])
        holders = self._holders(row, placement.fused[placement.position])
        for rank in ranks:
            number = rank // holders
            start = number * share
            yield _Segment(rank, placement.slab, start, start + share, stored_at, original=number * holders)

    def _grouped_segments(self, placement: _Placement, groups: int) -> Iterator[_Segment]:
        """The parts take turns, group by group, and only that fused whole is split."""
        turns = [self._length(placement.row, part) // groups for part in placement.fused]
        turn, turn_offset = turns[placement.position], sum(turns[: placement.position])
        share = self._largest_share(sum(turns) * groups)
        for group in range(groups):
            start, end_of_turn = group * turn, (group + 1) * turn
            while start < end_of_turn:
                in_fused_whole = group * sum(turns) + turn_offset + start % turn
                rank, stored_at = divmod(in_fused_whole, share)
                stop = min(end_of_turn, start + share - stored_at)
                yield _Segment(rank, placement.slab, start, stop, stored_at, original=rank)
                start = stop


def _in_order(tensor: OnDisk, buffer: memoryview) -> Iterator[tuple[File, int, memoryview]]:
    """Requests for as much of a scalar or a vector as the buffer holds."""
    for stored in stored_parts(tensor):
        if size := min(byte_count(stored), len(buffer)):
            yield stored.file, stored.offset, buffer[:size]
            buffer = buffer[size:]


def _slabs(row: Row) -> Iterator[tuple[str, ...]]:
    return (_slab(row, slab) for slab in range(max(row.stack, 1)))


def _slab(row: Row, slab: int) -> tuple[str, ...]:
    """A row's parts are dealt out evenly to the indices of its leading axis. Without one, it is one slab."""
    parts, slabs = row.parts, max(row.stack, 1)
    return parts[len(parts) * slab // slabs : len(parts) * (slab + 1) // slabs]


def _slabs_in(row: Row, stored_box: Box) -> tuple[Iterable[int], Box]:
    """The slabs of a rank's tensor that a box reaches into, and the box within each."""
    if row.outer:
        layers, experts = range(*stored_box[0]), range(*stored_box[1])
        return [
            layer * row.stack // row.outer + expert for layer in layers for expert in experts
        ], stored_box[2:]
    return (range(*stored_box[0]), stored_box[1:]) if row.stack else (range(1), stored_box)


def _leading_box(row: Row, slab: int) -> Box:
    indices = divmod(slab, row.stack // row.outer) if row.outer else [slab] if row.stack else []
    return tuple((index, index + 1) for index in indices)


def _moved(box: Box, axis: int, distance: int) -> Box:
    return tuple((a + distance, b + distance) if at == axis else (a, b) for at, (a, b) in enumerate(box))


def _between(box: Box, axis: int, start: int, stop: int) -> Box:
    return tuple((start, stop) if at == axis else side for at, side in enumerate(box))


def _clipped(box: Box, axis: int, segment: _Segment) -> Box | None:
    """None where the segment lies outside the box."""
    if not box:
        return box
    start, stop = max(box[axis][0], segment.start), min(box[axis][1], segment.stop)
    return _between(box, axis, start, stop) if start < stop else None


def _parted(box: Box, axis: int, shape: Indices) -> list[Box]:
    """Into what lies in a tensor of this shape, and the padding after it."""
    if not box or not box[axis][0] < shape[axis] < box[axis][1]:
        return [box]
    return [_between(box, axis, box[axis][0], shape[axis]), _between(box, axis, shape[axis], box[axis][1])]


def _places(
    placement: _Placement, segment: _Segment, box: Box, runs: Callable[[int, int, int], Iterable[RowRun]]
) -> Iterator[Place]:
    """The box lies in the segment. `runs` cuts its rows where they have a rotary order."""
    row, head = placement.row, placement.rotary_head
    part, is_copy = placement.fused[placement.position], placement.is_copy or segment.rank != segment.original
    for run in runs(*box[0], head) if head else [None]:
        canonical, stored = ((run.canonical, *box[1:]), (run.stored, *box[1:])) if run else (box, box)
        stored = _moved(stored, fused_axis(row), segment.stored_at - segment.start)
        stored = stored[::-1] if row.transposed else stored
        stored = (*_leading_box(row, segment.slab), *stored)
        skips = run is not None and not run.whole_heads
        yield Place(
            segment.rank,
            row,
            part,
            canonical,
            stored,
            None if skips else head,
            skips,
            segment.original,
            is_copy,
        )

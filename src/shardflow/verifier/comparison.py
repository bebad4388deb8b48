"""Comparing stretches of the output's files with the source, from each output element back to its origin."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardflow.index.dtypes import DType
from shardflow.mapping.formulas import Formula, Read
from shardflow.mapping.keymap import Computation
from shardflow.runtime.arrays import Array
from shardflow.runtime.checks import Checks
from shardflow.runtime.memo import Memo
from shardflow.runtime.raw_blocks import RawBlocks
from shardflow.runtime.workspace import Workspace
from shardflow.schema.values import Replicas
from shardflow.verifier import values
from shardflow.verifier.addressing import Box, boxes_between, element_count, row_major_strides, shape_of
from shardflow.verifier.batching import Batch, batches
from shardflow.verifier.blocks import tiles
from shardflow.verifier.checkpoint import Checkpoint, Piece, Place
from shardflow.verifier.file_maps import FileMap
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.reading import Bits, Wanted, gathered, part_of, read_beside
from shardflow.verifier.survey import OutputFile
from shardflow.verifier.tally import Difference, Tally

if TYPE_CHECKING:
    from shardflow.verifier.formula_check import FormulaCheck


@dataclass(frozen=True)
class Shown:
    """A stretch of an output file."""

    name: str
    file: OutputFile
    start: int
    memory: Array
    """Its bytes on the device."""


@dataclass(frozen=True, slots=True)
class _Block:
    """A place in each tensor of a batch, and what the source holds of it: nothing, if it is padding."""

    shown: Shown
    batch: Batch
    place: Place
    pieces: list[Piece]
    formula: Formula | None = None
    """Where it is computed. The pieces are then the interpreter's to find."""

    @property
    def dtype(self) -> DType:
        return self.batch.items[0].dtype

    @property
    def keys(self) -> list[str]:
        return [item.key for item in self.batch.items]


class Comparison:
    def __init__(
        self, operands: Sequence[Checkpoint], output: Checkpoint, replicas: Replicas, computation: Computation
    ) -> None:
        """The first operand is the source."""
        self._operands, self._source, self._output, self._replicas = operands, operands[0], output, replicas
        self._rows = {row.key: row for row in output.arrangement.rows}
        self._with_products, self._memo = computation.with_products, Memo()
        self._formulas = dict(computation.formulas)
        for part in output.arrangement.weights.keys() - self._formulas.keys() if computation.steps else ():
            if self._source.is_derived(part):
                self._formulas[part] = Read(part)
        self._computed = {
            key for key, row in self._rows.items() if not self._formulas.keys().isdisjoint(row.parts)
        }

    def run(
        self, workspace: Workspace, stretches: Sequence[Shown], ledger: Ledger, at_hand: RawBlocks | None
    ) -> Tally:
        """Inside the workspace's step. Whatever of the source is not `at_hand` is read."""
        blocks = list(self._blocks(stretches, workspace.tile))
        wanted = [
            Wanted(piece.stored, ledger, block.batch.peers(piece.place))
            for block in blocks
            for piece in block.pieces
        ]
        read, held = read_beside(workspace, wanted, [at_hand] if at_hand else [])
        formulas = self._formula_checks(workspace, blocks, ledger, held)
        return workspace.run_checked(functools.partial(self._compare, workspace, blocks, read, formulas))

    def _blocks(self, stretches: Sequence[Shown], tile: int) -> Iterator[_Block]:
        by_map: dict[FileMap, list[Shown]] = defaultdict(list)
        for shown in stretches:
            by_map[shown.file.map].append(shown)
        for file, alike in by_map.items():
            start, stop = alike[0].start, alike[0].start + len(alike[0].memory)
            for batch in batches(file, start, stop, self._source, self._output, self._rows, self._computed):
                boxes = _boxes(batch, start, stop)
                if batch.rows[0].key in self._computed:
                    boxes = (each for box in boxes for each in tiles(box, tile))
                for box in boxes:
                    for shown in alike:
                        for place in self._output.places_in(shown.file.rank, batch.rows[0], box):
                            yield self._block(shown, batch, place)

    def _block(self, shown: Shown, batch: Batch, place: Place) -> _Block:
        shape = self._output.arrangement.weights[place.part].shape
        if any(start >= length for (start, _), length in zip(place.box, shape, strict=True)):
            return _Block(shown, batch, place, [])
        formula = self._formulas.get(place.part)
        return _Block(shown, batch, place, [] if formula else self._pieces(place), formula)

    def _formula_checks(
        self, workspace: Workspace, blocks: list[_Block], ledger: Ledger, at_hand: list[RawBlocks]
    ) -> list["FormulaCheck"]:
        """One for each block with a formula."""
        computed = [(block, block.formula) for block in blocks if block.formula]
        if not computed:
            return []
        from shardflow.verifier.formula_check import FormulaCheck  # these import torch
        from shardflow.verifier.interpreter import Interpreter

        interpreter = Interpreter(self._operands, self._memo, workspace, ledger, at_hand)
        terms, found = interpreter.read([(formula, block.place.box) for block, formula in computed]), []
        for (block, formula), term in zip(computed, terms, strict=True):
            before = self._source.arrangement.weights.get(part := block.place.part)
            may_underflow = before is not None and values.can_underflow(before.dtype, block.dtype)
            found.append(
                FormulaCheck(
                    block.keys[0], formula, term, block.dtype, part in self._with_products, may_underflow
                )
            )
        return found

    def _pieces(self, place: Place) -> list[Piece]:
        """The first copy, or all that are averaged."""
        weight, (home, _) = self._source.arrangement.weights[place.part], self._source.home(place.part)
        averages = self._replicas == "mean" and home.split is None and values.is_plain_float(weight.dtype)
        pieces = self._source.pieces(place.part, place.box, copies=averages)
        return [piece for piece in pieces if piece.place.row is home]

    def _compare(
        self,
        workspace: Workspace,
        blocks: list[_Block],
        read: list[Bits],
        formulas: list["FormulaCheck"],
        checks: Checks,
    ) -> Tally:
        tally, bits, formula_checks = Tally(), iter(read), iter(formulas)
        for block in blocks:
            found, place = _written(workspace, block), block.place
            if block.formula:
                mask = next(formula_checks).faults(found, None if place.is_copy else tally, checks)
                _note(tally, tally.wrong_values, block, place.box, mask)
            elif not block.pieces:
                _note(tally, tally.nonzero_output_padding, block, place.box, values.not_zero(found, checks))
                continue
            copies: dict[Box, list[tuple[Piece, Bits]]] = defaultdict(list)
            for piece in block.pieces:
                copies[piece.place.box].append((piece, next(bits)))
            for box, held in copies.items():
                expected = _expected(block, held, tally, checks)
                mask = values.differences(expected, part_of(found, block.place.box, box), checks)
                _note(tally, tally.wrong_values, block, box, mask)
            if not place.is_copy and (mask := values.non_finite(found, block.dtype, checks)) is not None:
                tally.non_finite += Counter(
                    {key: int(own.sum()) for key, own in zip(block.keys, mask, strict=True)}
                )
        return tally


def _boxes(batch: Batch, start: int, stop: int) -> Iterator[Box]:
    """What lies between these offsets of the first item, as boxes of the rank's tensor."""
    item = batch.items[0]
    ends = (
        (offset - item.start) // item.dtype.size for offset in (max(start, item.start), min(stop, item.stop))
    )
    for box in boxes_between(shape_of(item.box), *ends):
        yield tuple((at + first, at + last) for (at, _), (first, last) in zip(item.box, box, strict=True))


def _written(workspace: Workspace, block: _Block) -> Array:
    """The output's bits at the block's place, in canonical order."""
    first, box, size = block.batch.items[0], block.place.stored_box, block.dtype.size
    strides = row_major_strides(shape_of(first.box))
    corner = (start - at for (start, _), (at, _) in zip(box, first.box, strict=True))
    shift = sum(map(operator.mul, corner, strides)) * size - block.shown.start
    positions = [item.start + shift for item in block.batch.items]
    return block.place.unpack(
        gathered(workspace, block.shown.memory, positions, size, shape_of(box), strides)
    )


def _expected(block: _Block, held: list[tuple[Piece, Bits]], tally: Tally, checks: Checks) -> Array:
    """The source's bits, averaged and cast as the request asks."""
    copies = [piece.place.unpack(bits()) for piece, bits in held]
    before, after = held[0][0].stored.dtype, block.dtype
    if len(copies) == 1 and before == after:
        return copies[0]
    from shardflow.verifier import arithmetic  # it imports torch

    if len(copies) > 1:
        expected = arithmetic.after_mean(copies, before, after)
    else:
        expected = arithmetic.after_cast(copies[0], before, after, checks)
    if values.can_underflow(before, after) and not block.place.is_copy:
        tally.add_cast(block.keys, values.count_nonzero(copies[0]), values.count_nonzero(expected))
    return expected


def _note(
    tally: Tally, kind: dict[tuple[str, str], Difference], block: _Block, box: Box, faults: Array | None
) -> None:
    """This box has been compared in each tensor of the batch, and `faults` is a mask of what was wrong."""
    tally.bytes += len(block.batch.items) * element_count(box) * block.dtype.size
    for key, mask in () if faults is None else zip(block.keys, faults, strict=True):
        if mask.any():
            tally.add(kind, key, block.shown.name, Difference.of(mask, box))

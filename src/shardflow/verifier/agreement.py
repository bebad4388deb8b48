"""Checking that the tensors which are not averaged, such as integers, are equal in all checkpoints."""

from collections.abc import Iterator, Sequence

from shardflow.mapping.formulas import Agreed
from shardflow.mapping.keymap import KeyMap
from shardflow.runtime.budget import Reads, for_reading
from shardflow.runtime.memo import Memo
from shardflow.runtime.workspace import Backend, Workspace
from shardflow.verifier import values
from shardflow.verifier.addressing import Box, element_count, full_box
from shardflow.verifier.blocks import run_blocks, tiles
from shardflow.verifier.checkpoint import Checkpoint
from shardflow.verifier.tally import Difference, Tally


def disagreements(
    keymap: KeyMap, operands: Sequence[Checkpoint], memory: int, backend: Backend
) -> list[tuple[str, str]]:
    """Keys, each with what is wrong with it."""
    agreed = [formula for formula in keymap.computation.formulas.values() if isinstance(formula, Agreed)]
    if not agreed:
        return []
    from shardflow.verifier.interpreter import Interpreter  # it imports torch

    files = [tensor.file for operand in operands for tensor in operand.ranks[0].values()]
    (share, _), tally = for_reading(memory // 2, 2, Reads.of(files)), Tally()

    def blocks() -> Iterator[tuple[tuple[Agreed, Box], int]]:
        for formula in agreed:
            weight = keymap.source.weights[formula.reads[0].part]
            cost = 2 * weight.dtype.size * len(formula.reads)
            for box in tiles(full_box(weight.shape), share.arena // cost):
                yield (formula, box), element_count(box) * cost

    def check(workspace: Workspace, batch: list[tuple[Agreed, Box]]) -> int:
        interpreter = Interpreter(operands, Memo(), workspace, None, [])
        for formula, box in batch:
            with workspace.step():
                terms = interpreter.read([(read, box) for read in formula.reads])
                first, *others = (term.bits(read) for term, read in zip(terms, formula.reads, strict=True))
                for read, bits in zip(formula.reads[1:], others, strict=True):
                    if (mask := values.differences(first, bits)) is not None:
                        key, url = (
                            operands[0].home(read.part)[0].key,
                            keymap.computation.operands[read.operand - 1].url,
                        )
                        tally.add(tally.wrong_values, key, url, Difference.of(mask, box))
        return 0

    run_blocks(blocks(), share.arena, check, share, backend, lambda done: None)
    return [(key, f"{url} differs in {found}") for (key, url), found in sorted(tally.wrong_values.items())]

"""The memory that the comparison needs, which is settled before NumPy or torch is imported."""

from shardflow.mapping.formulas import Read, reads_of
from shardflow.mapping.keymap import KeyMap


def checking_expansion(keymap: KeyMap, files: int) -> int:
    """Working bytes per byte of output at worst, where so many files are checked side by side.

    There is room to read the source again for all of them, and for the temporaries of one at a time."""
    before, after, formulas = keymap.source.weights, keymap.target.weights, keymap.computation.formulas
    copies = len(keymap.ranks) if keymap.replicas == "mean" else 1
    worst, computes = 1, keymap.computes
    for source, output in {
        (before[part].dtype.size, weight.dtype.size) for part, weight in after.items() if part not in formulas
    }:
        gathered_and_reordered = 2 * (copies * source + output)
        computed = 8 * copies + 48 if copies > 1 else 2 * (source + output) if computes else 1
        per_element = copies * source + -(-(gathered_and_reordered + computed) // files)
        worst = max(worst, -(-per_element // output))
    return max(worst, _of_formulas(keymap)) if keymap.computation.steps else worst


def _of_formulas(keymap: KeyMap) -> int:
    """They are worked out in tiles, whose temporaries take no more than their operands."""
    operands, worst = keymap.operands, 1
    for part, weight in keymap.target.weights.items():
        reads = reads_of(keymap.computation.formulas.get(part, Read(part)))
        sizes = (operands[read.operand].arrangement.weights[read.part].dtype.size for read in reads)
        worst = max(worst, -(-2 * sum(sizes) // weight.dtype.size))
    return worst

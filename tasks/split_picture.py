"""A drawing of how the tensors lie on the ranks: one shape for each way of splitting, with its keys."""

import textwrap
from collections import defaultdict

from shardflow.mapping.keymap import Arrangement
from shardflow.wording import collapse, printable

_DRAWN_RANKS = 4
_KEYS = 12
_WIDTH = 4 * _DRAWN_RANKS + 3
COLUMNS = 64
"""The UI does not wrap a block of code, and shows so much of one in a window that is 1280 pixels wide."""


def split_picture(arrangement: Arrangement, tp: int) -> list[str]:
    groups: dict[tuple[int | None, int], list[tuple[str, str]]] = defaultdict(list)
    for row in arrangement.rows:
        split = row.stored_split if tp > 1 else None
        shape = " × ".join(map(str, arrangement.stored_shape(row))) or "scalar"  # noqa: RUF001
        groups[split, 1 if split is None else row.fused].append((row.key, shape))
    lines = []
    for (split, parts), keys in sorted(
        groups.items(), key=lambda item: (item[0][0] is None, item[0][0] or 0)
    ):
        names = collapse(keys)
        names = names if len(names) <= _KEYS + 1 else [*names[:_KEYS], f"and {len(names) - _KEYS:,} more"]
        lines += [_caption(split, parts, tp), *_drawing(split, tp)]
        for name in names:
            lines += textwrap.wrap(printable(name), COLUMNS, subsequent_indent="    ", break_on_hyphens=False)
        lines.append("")
    return lines[:-1]


def _caption(split: int | None, parts: int, tp: int) -> str:
    if split is None:
        return "Whole on every rank" if tp > 1 else "Whole, on one rank"
    along = {0: "rows (dim 0)", 1: "columns (dim 1)"}.get(split, f"dim {split}")
    return f"Split by {along}" + (f", each of {parts} fused parts by itself" if parts > 1 else "")


def _drawing(split: int | None, tp: int) -> list[str]:
    ranks = [str(rank) for rank in range(tp)] if tp <= _DRAWN_RANKS else ["0", "1", "…", str(tp - 1)]
    if split is None:
        return _grid([[f"ranks 0-{tp - 1}" if tp > 1 else "rank 0"]])
    if split == 0:
        return _grid([[rank if rank == "…" else f"rank {rank}"] for rank in ranks])
    return _grid([ranks], height=3)


def _grid(cells: list[list[str]], height: int = 1) -> list[str]:
    columns = len(cells[0])
    width = (_WIDTH + 1) // columns - 1

    def rule(left: str, middle: str, right: str) -> str:
        return left + middle.join(["─" * width] * columns) + right

    lines = [rule("┌", "┬", "┐")]
    for row in cells:
        for line in range(height):
            lines.append(
                "│" + "│".join((text if line == height // 2 else "").center(width) for text in row) + "│"
            )
        lines.append(rule("├", "┼", "┤"))
    return [*lines[:-1], rule("└", "┴", "┘")]

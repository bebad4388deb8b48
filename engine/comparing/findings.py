"""The comparison itself: what each side has, and how what both have differs."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

from shardflow import stages
from shardflow.budget import Reads
from shardflow.comparing.measures import Gap, Tolerance, is_number
from shardflow.comparing.operands import Operand, align
from shardflow.comparing.tensors import Pair, measure_pairs, wholes
from shardflow.errors import RequestError
from shardflow.index import Value
from shardflow.job import Job
from shardflow.manifest import KeyRecord
from shardflow.progress import Progress
from shardflow.recipe import Recipe
from shardflow.reporting import source_record
from shardflow.results import Comparison, Mismatch, ValueGap
from shardflow.storage.locate import options_for
from shardflow.storage.urls import scheme
from shardflow.verifier.blocks import Side
from shardflow.verifier.verdicts import source_faults
from shardflow.workspace import choose_device

OPTIONS = {"model", "select", "drop", "rename", "split", "replicate", "device", "memory"}
OPTIONS |= {"source_option", "dest_option"}


def compare_sources(
    a: Any, b: Any, atol: Any, rtol: Any, options: dict[str, Any], progress: Progress
) -> Comparison:
    """A is read with `source_option`. So is B, in the same kind of store, unless it has `dest_option`."""
    start, tolerance = time.monotonic(), _tolerance(atol, rtol)
    problems = [f"{name}: required" for name, url in (("a", a), ("b", b)) if not url]
    if problems := problems + [
        f"{name}: compare has no such option" for name in sorted(set(options) - OPTIONS)
    ]:
        raise RequestError("the request is not valid", problems)
    recipe = Recipe(source=a, dest=b, **options)
    device = choose_device(recipe.device)
    with Job(recipe, progress) as job:
        sources = []
        for job.recipe in _side_recipes(recipe):
            sources.append(stages.fetch(job))
        with job.stage("compare"), sources[0].pinned(), sources[1].pinned():
            operands, by_table = align(sources, recipe)
            tensors = [wholes(operand, by_table) for operand in operands]
            pairs = [(tensor, tensors[1][name]) for name, tensor in tensors[0].items() if name in tensors[1]]
            alike = [pair for pair in pairs if _comparable(pair)]
            total = sum(first.nbytes for first, _ in alike)
            gaps = measure_pairs(
                alike,
                tolerance,
                Reads.of([file for source in sources for file in source.files]),
                recipe.memory,
                device,
                lambda done: progress.advance("compare", done, total),
            )
            by_label = {alike[number][0].label: gap for number, gap in gaps.items()}
            mismatches = [
                found for pair in pairs if (found := _tensor_mismatch(pair, by_label.get(pair[0].label)))
            ]
            for name, operand in zip("AB", operands, strict=True):
                faults = source_faults(Side(operand.arrangement, operand.ranks), recipe.memory, device)
                mismatches += [Mismatch(key=key, note=f"in {name}, {fault}") for key, fault in faults]
    only = [
        [tensor.label for name, tensor in mine.items() if name not in theirs]
        + [key for key, value in own.values.items() if value.plain and key not in other.values]
        for mine, theirs, own, other in zip(tensors, tensors[::-1], operands, operands[::-1], strict=True)
    ]
    values = [
        (key, value, operands[1].values[key])
        for key, value in operands[0].values.items()
        if key in operands[1].values
    ]
    mismatches += [found for entry in values if (found := _value_mismatch(*entry, tolerance))]
    return Comparison(
        equal=not (mismatches or only[0] or only[1]),
        a=source_record(sources[0], operands[0].layout),
        b=source_record(sources[1], operands[1].layout),
        atol=tolerance.atol if tolerance else None,
        rtol=tolerance.rtol if tolerance else None,
        tensors=len(pairs),
        bytes=total,
        values=sum(first.plain and second.plain for _, first, second in values),
        only_in_a=tuple(only[0]),
        only_in_b=tuple(only[1]),
        mismatches=tuple(sorted(mismatches, key=_badness, reverse=True)),
        not_compared=tuple(_not_compared(operands)),
        warnings=tuple(warning for source in sources for warning in source.warnings),
        seconds=round(time.monotonic() - start, 3),
    )


def _tolerance(atol: Any, rtol: Any) -> Tolerance | None:
    numbers = []
    for name, value in (("atol", atol), ("rtol", rtol)):
        try:
            numbers.append(0.0 if value is None else float(value))
        except (TypeError, ValueError):
            numbers.append(math.nan)
        if isinstance(value, bool) or not 0 <= numbers[-1] < math.inf:
            raise RequestError(
                "the request is not valid", [f"{name}: expected a number from 0 up, found {value!r}"]
            )
    return None if atol is None and rtol is None else Tolerance(*numbers)


def _side_recipes(recipe: Recipe) -> list[Recipe]:
    a, b, given = recipe.source, recipe.dest or "", recipe.source_option
    local = [scheme(url) in (None, "file") for url in (a, b)]
    first, second = ({}, given) if local == [True, False] else (given, options_for(b, a, given))
    return [
        recipe.model_copy(update={"source_option": first}),
        recipe.model_copy(update={"source": b, "source_option": recipe.dest_option or second}),
    ]


def _comparable(pair: Pair) -> bool:
    a, b = pair
    return a.shape == b.shape and (a.dtype == b.dtype or (is_number(a.dtype) and is_number(b.dtype)))


def _tensor_mismatch(pair: Pair, gap: Gap | None) -> Mismatch | None:
    a, b = pair
    if gap is None and (a.dtype, a.shape) == (b.dtype, b.shape):
        return None
    values = None
    if gap is not None and gap.differing is not None:
        numeric = is_number(a.dtype)
        values = ValueGap(
            count=gap.differing.elements,
            of=math.prod(a.shape),
            non_finite=gap.non_finite,
            largest=_finite(gap.largest) if numeric else None,
            relative_l2=_ratio(gap.distance, gap.norm) if numeric else None,
            first=gap.differing.first,
        )
    return Mismatch(
        key=a.label,
        dtypes=None if a.dtype == b.dtype else (str(a.dtype), str(b.dtype)),
        shapes=None if a.shape == b.shape else (a.shape, b.shape),
        values=values,
    )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _ratio(distance: float, norm: float) -> float | None:
    return _finite(distance / norm) if norm else (None if distance else 0.0)


def _value_mismatch(key: str, a: Value, b: Value, tolerance: Tolerance | None) -> Mismatch | None:
    if not a.plain and not b.plain:
        return None
    left, right = a.content, b.content
    same = a.kind == b.kind and (
        left.hex() == right.hex() if isinstance(left, float) and isinstance(right, float) else left == right
    )
    if tolerance and isinstance(left, int | float) and isinstance(right, int | float) and not same:
        try:
            same = abs(left - right) <= tolerance.atol + tolerance.rtol * abs(right) < math.inf
        except OverflowError:
            same = False
    return None if same else Mismatch(key=key, note=f"{_shown(a)} in A, {_shown(b)} in B")


def _shown(value: Value) -> str:
    if isinstance(value.content, int) and value.content.bit_length() > 256:
        return f"an integer of {value.content.bit_length()} bits"
    text = repr(value.content) if value.plain else f"a {value.kind}"
    return text if len(text) <= 80 else f"{text[:79]}…"


def _badness(mismatch: Mismatch) -> tuple[int, float]:
    values = mismatch.values
    if mismatch.shapes:
        return 4, 0
    if values is not None and values.non_finite:
        return 3, values.non_finite
    if values is not None:
        return 2, math.inf if values.relative_l2 is None else values.relative_l2
    return (1 if mismatch.dtypes else 0), 0


def _not_compared(operands: list[Operand]) -> Iterator[KeyRecord]:
    reasons = [
        {key: reason.removeprefix("dropped: ") for key, reason in own.left_out.items()}
        | {
            key: f"a {value.kind}"
            for key, value in own.values.items()
            if not value.plain and not other.values.get(key, value).plain
        }
        for own, other in zip(operands, operands[::-1], strict=True)
    ]
    for key in reasons[0] | reasons[1]:
        sides = " and ".join(name for name, side in zip("AB", reasons, strict=True) if key in side)
        yield KeyRecord(source=key, rule=f"{reasons[0].get(key) or reasons[1][key]} (in {sides})")

"""The comparison itself: what each side has, and how what both have differs."""

import math
import time
from typing import Any

from shardflow.errors import RequestError
from shardflow.index.tensors import locate_all
from shardflow.operations.comparing.measures import Tolerance, is_number
from shardflow.operations.comparing.mismatches import badness, tensor_mismatch, value_mismatch
from shardflow.operations.comparing.operands import Operand, align
from shardflow.operations.comparing.tensors import MergedTensor, Pair, PairMeasurer, merged_tensors, stand_in
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job
from shardflow.progress import Progress
from shardflow.runtime.budget import Reads
from shardflow.runtime.devices import choose_device
from shardflow.runtime.on_torch import TorchBackend
from shardflow.schema.manifest import KeyRecord
from shardflow.schema.recipe import Recipe, options_of
from shardflow.schema.results import Comparison, Mismatch
from shardflow.source.record import source_record
from shardflow.storage.locate import options_for
from shardflow.storage.urls import scheme
from shardflow.verifier.checkpoint import Checkpoint
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.source_check import source_faults


def compare_sources(
    a: Any, b: Any, atol: Any, rtol: Any, options: dict[str, Any], progress: Progress
) -> Comparison:
    start, tolerance, recipe = time.monotonic(), _tolerance(atol, rtol), _recipe(a, b, options)
    with Job(recipe, progress) as job, Job(_first(recipe)) as first, Job(_second(recipe)) as second:
        sources = [stages.fetch(first), stages.fetch(second)]
        with job.stage("compare"), sources[0].pinned(), sources[1].pinned():
            (left, right), by_table = align(sources, recipe, tolerance is not None)
            ours, theirs = merged_tensors(left, by_table), merged_tensors(right, by_table)
            stand_in(ours, left.ties, theirs)
            stand_in(theirs, right.ties, ours)
            pairs = [(tensor, theirs[name]) for name, tensor in ours.items() if name in theirs]
            mismatches = _tensor_mismatches(job, pairs, [left, right], tolerance)
    values = [(key, value, right.values[key]) for key, value in left.values.items() if key in right.values]
    mismatches += [found for entry in values if (found := value_mismatch(*entry, tolerance))]
    only_in_a, only_in_b = _only(left, ours, right, theirs), _only(right, theirs, left, ours)
    return Comparison(
        equal=not (mismatches or only_in_a or only_in_b),
        a=source_record(left.source, left.layout),
        b=source_record(right.source, right.layout),
        atol=tolerance.atol if tolerance else None,
        rtol=tolerance.rtol if tolerance else None,
        tensors=len(pairs),
        bytes=sum(pair[0].nbytes for pair in filter(_comparable, pairs)),
        values=sum(one.plain and other.plain for _, one, other in values),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        mismatches=tuple(sorted(mismatches, key=badness, reverse=True)),
        not_compared=_not_compared(_passed_over(left, right), _passed_over(right, left)),
        warnings=tuple(dict.fromkeys(warning for side in (left, right) for warning in side.source.warnings)),
        seconds=round(time.monotonic() - start, 3),
    )


def _recipe(a: Any, b: Any, options: dict[str, Any]) -> Recipe:
    problems = [f"{name}: required" for name, url in (("a", a), ("b", b)) if not url]
    unknown = sorted(options.keys() - options_of("compare").keys())
    problems += [f"{name}: compare has no such option" for name in unknown]
    if problems:
        raise RequestError("the request is not valid", problems)
    return Recipe(source=a, dest=b, **options)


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


def _only_b_is_remote(recipe: Recipe) -> bool:
    return scheme(recipe.source) in (None, "file") and scheme(recipe.dest or "") not in (None, "file")


def _first(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"source_option": {}} if _only_b_is_remote(recipe) else {})


def _second(recipe: Recipe) -> Recipe:
    """B has `dest_option`, or else `source_option` where that can be meant for it."""
    given, b = recipe.source_option, recipe.dest or ""
    shared = given if _only_b_is_remote(recipe) else options_for(b, recipe.source, given)
    return recipe.model_copy(update={"source": b, "source_option": recipe.dest_option or shared})


def _comparable(pair: Pair) -> bool:
    a, b = pair
    return a.shape == b.shape and (a.dtype == b.dtype or (is_number(a.dtype) and is_number(b.dtype)))


def _tensor_mismatches(
    job: Job, pairs: list[Pair], operands: list[Operand], tolerance: Tolerance | None
) -> list[Mismatch]:
    memory, backend = job.recipe.memory, TorchBackend(choose_device(job.recipe.device))
    alike = list(filter(_comparable, pairs))
    locate_all(tensor for operand in operands for tensor in operand.ranks[0].values())
    ledgers = [Ledger(operand.ranks, {}, {}) for operand in operands]
    total = sum(a.nbytes for a, _ in alike)
    reads = Reads.of([file for operand in operands for file in operand.source.files])

    def report(done: int) -> None:
        job.progress.advance("compare", done, total)

    deviations = PairMeasurer(alike, tolerance, ledgers).run(reads, memory, backend, report)
    by_label = {alike[number][0].label: deviation for number, deviation in deviations.items()}
    mismatches = [found for pair in pairs if (found := tensor_mismatch(pair, by_label.get(pair[0].label)))]
    buffer = memoryview(bytearray(min(memory // 4, (32 if reads.remote else 4) << 20)))
    for name, operand, ledger in zip("AB", operands, ledgers, strict=True):
        faults = source_faults(Checkpoint(operand.arrangement, operand.ranks), memory, backend)
        corrupt = ledger.problems(buffer, lambda: report(total))
        faults += [(problem[0], f"it {problem[1]}") for problem in corrupt]
        mismatches += [Mismatch(key=key, note=f"in {name}, {fault}") for key, fault in faults]
    return mismatches


def _only(
    own: Operand, ours: dict[str, MergedTensor], other: Operand, theirs: dict[str, MergedTensor]
) -> tuple[str, ...]:
    tensors = [tensor.label for name, tensor in ours.items() if name not in theirs]
    return (*tensors, *(key for key, value in own.values.items() if value.plain and key not in other.values))


def _passed_over(own: Operand, other: Operand) -> dict[str, str]:
    """An object across from a plain value is a difference instead."""
    objects = {key: value for key, value in own.values.items() if not value.plain}
    return own.left_out | {
        key: f"no tensor, number or string: {value.kind}"
        for key, value in objects.items()
        if not other.values.get(key, value).plain
    }


def _not_compared(in_a: dict[str, str], in_b: dict[str, str]) -> tuple[KeyRecord, ...]:
    def sides(key: str) -> str:
        return " and ".join(name for name, side in (("A", in_a), ("B", in_b)) if key in side)

    return tuple(KeyRecord(source=key, rule=f"{why} (in {sides(key)})") for key, why in (in_b | in_a).items())

"""Averaging checkpoints of one model: their canonical tensors are matched, whatever their layouts."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.index.key_names import is_adapter, matches
from shardflow.layouts.hf import HF
from shardflow.layouts.plain import PLAIN
from shardflow.mapping.binding import MappedSource, bind
from shardflow.mapping.config_differences import differences
from shardflow.mapping.conflicts import head_conflicts
from shardflow.mapping.formulas import Agreed, Formula, Read, Sum
from shardflow.mapping.identify import identify
from shardflow.mapping.keymap import Operand
from shardflow.mapping.preparation import Prepared
from shardflow.schema.recipe import Recipe
from shardflow.wording import Problem, count

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def averaged(mapped: MappedSource, others: Sequence[Prepared], recipe: Recipe) -> MappedSource:
    if not others:
        return mapped
    if factors := list(filter(is_adapter, mapped.remapped.ranks[0])):
        headline = (
            f"cannot average LoRA adapters, such as {factors[0]}: the mean of A and B is not that of B @ A"
        )
        raise RequestError(headline, advice="Merge each into its base first, and average the results.")
    weights = recipe.average_weights or (1.0,) * (len(others) + 1)
    shares = [weight / sum(weights) for weight in weights]
    sides = [_bound_alike(other, mapped, recipe) for other in others]
    operands = [
        Operand(other.source.url, side.remapped.ranks, side.arrangement)
        for other, side in zip(others, sides, strict=True)
    ]
    formulas: dict[str, Formula] = {}
    unlearned = _unlearned(mapped)
    for part, weight in mapped.arrangement.weights.items():
        if part not in unlearned:
            reads = tuple(Read(part, number) for number in range(len(weights)))
            is_float = weight.dtype.castable
            formulas[part] = Sum(tuple(zip(shares, reads, strict=True))) if is_float else Agreed(reads)
    steps = (*mapped.computation.steps, f"averaged with {count(len(others), 'other checkpoint')}")
    computation = replace(mapped.computation, operands=tuple(operands), formulas=formulas, steps=steps)
    warnings = [
        f"{other.source.url}: {text}"
        for other, side in zip(others, sides, strict=True)
        for text in side.warnings
    ]
    warnings += _other_vocabularies(mapped, others)
    return replace(mapped, computation=computation, warnings=[*mapped.warnings, *warnings])


def _other_vocabularies(mapped: MappedSource, others: Sequence[Prepared]) -> Iterator[str]:
    ours = mapped.identity.description.sidecars
    for other in others:
        theirs = other.source.description.sidecars
        for name in _VOCABULARIES:
            if name in ours and name in theirs and ours[name].data != theirs[name].data:
                yield f"{other.source.url} has another {name} than the source"


def _bound_alike(other: Prepared, like: MappedSource, recipe: Recipe) -> MappedSource:
    """By the same kind of table as the source, so that their canonical tensors have the same names."""
    source, remapped = other.source, replace(other.remapped, unused_rules=())
    source = replace(source, description=replace(source.description, family=like.identity.family))
    if len(remapped.ranks) == 1 and not any(row.is_extra and row.fused > 1 for row in like.arrangement.rows):
        recipe = recipe.model_copy(update={"split": (), "replicate": ()})
    identity = identify(source, remapped.ranks, recipe, by_any_table=like.identity.model is not None)
    if like.identity.family and identity.layout is PLAIN and len(remapped.ranks) == 1:
        identity = replace(identity, layout=HF, family=like.identity.family)
    if like.identity.model and identity.model and not like.identity.model.has_head:
        identity = replace(identity, model=replace(identity.model, has_head=False))
    mapped = other.finish(bind(source, identity, remapped, recipe))
    headline = f"cannot average with {source.url}"
    if unlike := list(_of_models(like, mapped)):
        advice = "If they are one model all the same, give its config with --model."
        raise RequestError(f"{headline}, which is another model", unlike, advice)
    problems = list(mapped.problems) or list(_of_tensors(like, mapped))
    if mapped.arrangement.tp > 1:
        problems += [(key, "no rule tells how it was split") for key in mapped.unknown]
    if problems:
        raise RequestError(headline, problems, identity.obstacle if mapped.arrangement.tp > 1 else "")
    return mapped


def _of_models(ours: MappedSource, theirs: MappedSource) -> Iterator[str]:
    own, other = ours.identity, theirs.identity
    if own.description.config and other.description.config:
        yield from differences(own.description.config, other.description.config)
    if own.model and other.model:
        yield from head_conflicts(other.model, own.model)
        if (own.model.rope or "v2") != (other.model.rope or "v2"):
            yield f"the rotary version: {other.model.rope or 'v2'}, against {own.model.rope or 'v2'}"
    elif own.model or other.model:
        yield f"a table holds for only one of the two. {own.obstacle or other.obstacle}".strip()
    elif (
        own.layout is not other.layout
        and not own.family
        and {own.layout.name, other.layout.name} != {HF.name, PLAIN.name}
    ):
        yield f"without a table, {other.layout.name} cannot be matched with {own.layout.name}"


def _of_tensors(ours: MappedSource, theirs: MappedSource) -> Iterator[Problem]:
    own, other = ours.arrangement.weights, theirs.arrangement.weights
    for side, lacking, fault in (
        (ours, other, "only the source has it"),
        (theirs, own, "the source lacks it"),
    ):
        passed_over = _unlearned(side)
        for row in side.arrangement.rows:
            if any(part not in lacking and part not in passed_over for part in row.parts):
                yield row.key, fault
    for row in theirs.arrangement.rows:
        for first, second in {(own[part], other[part]) for part in row.parts if part in own}:
            are_floats = first.dtype.castable and second.dtype.castable
            if first.shape != second.shape or not (are_floats or first.dtype == second.dtype):
                found, expected = (f"{each.dtype} {list(each.shape)}" for each in (second, first))
                yield row.key, f"{found}, against the source's {expected}"


def _unlearned(mapped: MappedSource) -> Set[str]:
    """Buffers that some versions save and others do not. The source's stay as they are."""
    globs, family = mapped.arrangement.layout.extra_keys.recomputed, mapped.identity.family
    parts = {
        row.parts[0]
        for row in mapped.arrangement.rows
        if row.is_extra and any(matches(row.key, glob) for glob in globs)
    }
    return parts | set(family.not_saved if family else ())

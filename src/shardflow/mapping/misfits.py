"""Weights held against a skeleton: whether a misfit is the source's or the user's, and what would mend it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from shardflow.errors import Objection, RequestError
from shardflow.layouts.table import Form
from shardflow.mapping.binding import MappedSource, bind
from shardflow.mapping.fit import Fit
from shardflow.mapping.references import kept_names
from shardflow.mapping.remap import remap_keys
from shardflow.mapping.weight_signs import packed_keys
from shardflow.models.skeleton import Misfit, Shapes, Skeleton, best_fit, mending_prefixes, misfit
from shardflow.schema.manifest import ConfigCheck
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.wording import Problem, count, either, some

_OTHERWISE = (
    "Give the right config with --model. --layout plain converts the tensors as they are, without one."
)


@dataclass(frozen=True)
class Trial:
    skeleton: Skeleton
    misfit: Misfit
    mapped: MappedSource

    @staticmethod
    def best_of(skeletons: Iterable[Skeleton], mapped: MappedSource) -> "Trial":
        return Trial(*best_fit(skeletons, *_tensors(mapped)), mapped)

    def counts(self) -> str:
        kinds = {"missing": self.misfit.missing, "of another shape": self.misfit.mismatched}
        return " and ".join(f"{count(len(keys), 'tensor')} {kind}" for kind, keys in kinds.items() if keys)

    def mending_advice(self, recipe: Recipe) -> str:
        better = {
            prefix: len(found.faulty)
            for prefix, found in mending_prefixes(self.skeleton, *_tensors(self.mapped)).items()
            if len(found.faulty) < len(self.misfit.faulty)
        }
        if not better:
            return ""
        outer, least = f"{recipe.select.removesuffix('.')}." if recipe.select else "", min(better.values())
        best = [prefix for prefix, faults in better.items() if faults == least]
        best = [outer + prefix for prefix in best if not prefix.startswith(tuple(f"{b}." for b in best))]
        what = "Some of the model's keys lie" if least else "The model lies"
        return f"{what} under {either(f'`{prefix}`' for prefix in best)}: give --select {best[0]}."


def _tensors(mapped: MappedSource) -> tuple[Shapes, set[str] | None]:
    """Their shapes with the ranks merged, and the keys that may be packed."""
    rank, whole = mapped.remapped.ranks[0], replace(mapped.arrangement, form=Form())
    if mapped.arrangement.tp == 1 or mapped.identity.model is not None:
        shapes = {key: tensor.shape for key, tensor in rank.items()}
    else:
        shapes = {row.key: whole.stored_shape(replace(row, length=None)) for row in whole.rows}
    return shapes, packed_keys(rank) if mapped.identity.quantised else None


def judge(source: Source, trial: Trial, recipe: Recipe) -> Fit:
    skeleton, found = trial.skeleton, trial.misfit
    record = ConfigCheck(verdict="does not fit", detail=f"{trial.counts()}, against {skeleton.name}")
    summary = f"the weights do not fit {trial.mapped.identity.description.origin}: {record.detail}"
    objections, warnings = [], list(_remarks(trial))
    if not found.faulty:
        packed = (
            f", with {count(found.packed, 'quantised tensor')} checked by name only" if found.packed else ""
        )
        record = ConfigCheck(verdict="fits", detail=f"keys and shapes of {skeleton.name}{packed}")
    elif _is_the_users(source, trial, recipe):
        warnings.append(f"after your key rules, {summary}: {some(sorted(found.faulty))}")
    else:
        objections.append(Objection(summary, _problems(found), trial.mending_advice(recipe) or _OTHERWISE))
    return Fit(record, tuple(objections), tuple(warnings))


def _remarks(trial: Trial) -> Iterator[str]:
    found, name = trial.misfit, trial.skeleton.name
    if found.unexpected and not found.faulty:
        yield f"carried over as they are, with no place in {name}: {some(found.unexpected)}"
    if found.twice:
        yield f"there under two names, of which a loader keeps only one: {some(found.twice)}"
    if found.missing_parts:
        yield f"missing, though most uses do without them: {some(found.missing_parts)}"


def _problems(found: Misfit) -> list[Problem]:
    problems: list[Problem] = [
        (
            key,
            f"expected {list(expected)}, found {'gaps among its parts' if shape is None else list(shape)}",
        )
        for key, (expected, shape) in found.mismatched.items()
    ]
    problems += [(key, "missing") for key in found.missing]
    return [*problems, f"not expected: {some(found.unexpected)}"] if found.unexpected else problems


def _is_the_users(source: Source, trial: Trial, recipe: Recipe) -> bool:
    """Whether each fault would be gone without some of the user's rules."""
    no_rules = {"select": None, "drop": (), "rename": (), "default_remap": True}
    # With these two the user has chosen the nesting, so the model may lie anywhere in the source.
    chose_nesting = bool(recipe.select) or not recipe.default_remap
    faults, tried = trial.misfit.faulty, [recipe]
    for undone in ({"drop": ()}, {"rename": ()}, no_rules):
        if not faults or (other := recipe.model_copy(update=undone)) in tried:
            continue
        tried.append(other)
        with contextlib.suppress(RequestError):
            remapped = remap_keys(source.url, source.ranks, other, kept=kept_names(source, other))
            tensors = _tensors(bind(source, trial.mapped.identity, remapped, other))
            faults &= misfit(trial.skeleton, *tensors).faulty
            for found in (
                mending_prefixes(trial.skeleton, *tensors).values() if chose_nesting and faults else ()
            ):
                faults &= found.faulty
    return not faults

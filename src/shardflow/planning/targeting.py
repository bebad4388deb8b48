"""From a bound source to the key map of a request, or to every reason why there can be none."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardflow.errors import Objection, RequestError, refusal
from shardflow.formats import DCP, DEEPSPEED, FORMATS, Format
from shardflow.formats.metadata import NO_METADATA, Metadata
from shardflow.index.key_names import looks_fused, matches
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.settings import SidecarFiles
from shardflow.layouts.table import Form
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement, KeyMap
from shardflow.mapping.loose_keys import advice_on_rules
from shardflow.mapping.table_use import is_a_consumers
from shardflow.mapping.tabulation import constants
from shardflow.models.configs import Config
from shardflow.models.family import Family
from shardflow.planning.accounting import account, value_records
from shardflow.planning.additions import with_pickled_entries
from shardflow.planning.casting import Sparing, cast, usual_sparing
from shardflow.planning.form_problems import form_problems
from shardflow.planning.idle_options import idle_option_warnings, impossible_options
from shardflow.planning.metadata import output_metadata
from shardflow.planning.quantised_output import with_quantised_matrices
from shardflow.planning.sidecar_files import consumer_files
from shardflow.planning.translation import translate, without_unneeded
from shardflow.schema.manifest import ConfigCheck, KeyRecord
from shardflow.schema.recipe import Recipe
from shardflow.schema.values import MAX_TP, parse_split
from shardflow.source.fetched import Source
from shardflow.source.sidecars import Description
from shardflow.training.carrying import with_training_state
from shardflow.training.resumption import Resumption
from shardflow.wording import Problem, count, either, some

_LISTED_SIZES = 8
"""Where any number of ranks would do."""


@dataclass(frozen=True)
class Target:
    keymap: KeyMap
    format: Format
    keys: tuple[KeyRecord, ...]
    """Only for publishing."""
    default_steps: dict[str, int]
    """How many of those each step of the default remap changed."""
    warnings: tuple[str, ...]
    description: Description
    consumer_files: SidecarFiles
    objections: tuple[Objection, ...]
    config_check: ConfigCheck
    own_keys: tuple[str, ...]
    spared: dict[str, str]
    metadata: Metadata
    family: Family | None
    splits: dict[str, int | None]
    """Of the keys that no table has. A quantised matrix goes by its plain key."""
    quantisation: Config | None
    """The source's settings, where its weights are read by them."""
    resumption: Resumption | None = None


def legal_tp(arrangement: Arrangement) -> list[int]:
    """The sizes that all rows allow. Padding and uneven cuts would allow any, and so set no limit."""
    kinds = {
        (
            tuple(arrangement.weights[part].axes for part in row.parts[: row.fused]),
            row.split,
            row.padding,
            row.may_be_uneven,
            row.stack * (row.split is None),
        ): row
        for row in arrangement.rows
        if row.stored_split is not None
    }
    limits = [
        row.stack if row.split is None else max(axes[row.axis].count for axes in parts)
        for (parts, *_), row in kinds.items()
        if row.padding is None and not row.may_be_uneven
    ]
    without_limit = _LISTED_SIZES if any(row.may_be_uneven for row in kinds.values()) else 1
    sizes = range(1, min(min(limits, default=without_limit), MAX_TP) + 1)
    return [tp for tp in sizes if not any(arrangement.uneven(row, tp) for row in kinds.values())] or [1]


def resolve_target(
    source: Source,
    mapped: MappedSource,
    recipe: Recipe,
    purpose: Literal["publish", "inspect", "check", "load"] = "publish",
    sparing: Sparing | None = None,
) -> Target:
    """`sparing` is given for a release that exists, whose manifest tells what its cast spared."""
    layout, mesh = _target_layout(source, mapped, recipe), recipe.mesh
    usual = DCP.name if mesh.world_size > mesh.tp * mesh.pp else layout.format or source.format
    container = FORMATS[recipe.format or usual]
    written_as = None if purpose == "load" else container
    layout, live = _with_live_names(mapped, layout) if recipe.training_state else (layout, {})
    mapped = without_unneeded(mapped, layout)
    if layout is mapped.arrangement.layout and written_as is DCP and not recipe.default_remap:
        mapped = with_pickled_entries(mapped)
    options = _kept_variant(source, mapped) | live | recipe.layout_option
    form = Form(mesh.tp, mesh.pp, written_as is DCP or written_as is DEEPSPEED, options, recipe.ep)
    action = f"shard {source.url} across {count(mesh.tp, 'rank')}" if mesh.tp > 1 else f"convert {source.url}"
    if unfit := form_problems(mapped, layout, form, recipe, written_as):
        raise RequestError(f"cannot {action}", [*mapped.problems, *unfit])

    problems = list(mapped.problems)
    sparing = sparing or usual_sparing(source, mapped, recipe)
    plain, spared = _arrange(mapped, layout, form, recipe, sparing, problems)
    mapped, after = (mapped, plain) if problems else with_quantised_matrices(mapped, plain, recipe, problems)
    resumption = None
    if recipe.training_state and not (problems or mapped.fit.objections):
        mapped, after, resumption = with_training_state(source, mapped, after, container, recipe, problems)
    problems = list(dict.fromkeys(problems))
    needs_files = purpose in ("publish", "inspect")
    files = consumer_files(mapped.identity, layout, form) if needs_files else SidecarFiles()
    problems += [*files.problems, *_row_problems(after, written_as)]
    unsplittable, advice = _split_problems(mapped, after, source.manifest is not None)
    objections = (*mapped.fit.objections, *map(Objection, impossible_options(mapped, layout, recipe)))
    if problems or unsplittable or (objections and purpose == "load"):
        headline = f"cannot {action}{_sizes_that_work(after)}"
        raise refusal(headline, objections, [*problems, *unsplittable], [mapped.fit.advice, *advice])

    warnings = [
        *source.warnings,
        *(() if resumption else source.resume_warnings),
        *mapped.remapped.warnings(),
        *mapped.warnings,
    ]
    warnings += [
        *mapped.fit.warnings,
        *files.warnings,
        *_warnings(mapped, after, recipe),
        *idle_option_warnings(mapped, after, recipe),
    ]
    keymap = KeyMap(mapped.remapped.ranks, mapped.arrangement, after, recipe.replicas, mapped.computation)
    keys = account(mapped, after, mesh) if purpose == "publish" else ()
    keys += value_records(resumption.values) if keys and resumption else ()
    metadata, lost = output_metadata(source, keys, container, recipe) if keys else (NO_METADATA, [])
    metadata = replace(metadata, keeps_order=True) if recipe.quantize else metadata
    kept = dict.fromkeys(key.source for key in keys if key.to)
    steps = Counter(step for name in kept for step in mapped.remapped.steps.get(name, ()))
    return Target(
        keymap,
        container,
        keys,
        steps,
        (*warnings, *lost),
        mapped.identity.description,
        files,
        objections,
        mapped.fit.record,
        tuple(sorted(mapped.remapped.own_keys)),
        spared,
        metadata,
        mapped.identity.family,
        _splits(plain),
        mapped.quantisation.settings if mapped.quantisation else None,
        resumption,
    )


def _with_live_names(mapped: MappedSource, layout: Layout) -> tuple[Layout, dict[str, str]]:
    """And the options that give them. A trainer loads straight into its model, and converts no names."""
    family, model = mapped.identity.family, mapped.identity.model
    if layout is not HF:
        return layout, {}
    return TRANSFORMERS if family else HF, {"experts": "stacked"} if model and model.experts else {}


def _splits(plain: Arrangement) -> dict[str, int | None]:
    rows = (row for row in plain.rows if row.is_extra and not (row.padding or row.fused > 1))
    return {row.key: row.split for row in rows} if plain.tp > 1 else {}


def _target_layout(source: Source, mapped: MappedSource, recipe: Recipe) -> Layout:
    """Unless a layout is named, a model with a derived family is cut as transformers does.

    Two layout files with the same rules are one layout."""
    own = mapped.arrangement.layout
    layout = source.stated_target or (TRANSFORMERS if mapped.identity.family and recipe.tp > 1 else own)
    if layout.declaration and own.declaration and layout.declaration.rules == own.declaration.rules:
        return own
    return layout


def _kept_variant(source: Source, mapped: MappedSource) -> dict[str, str]:
    """A variant is kept only along with the layout itself. Naming a layout asks for its usual form."""
    before = mapped.arrangement
    variants = before.layout.variants
    choices = variants.choices if variants.are_kept and not source.stated_target else {}
    return {name: value for name, value in before.form.options.items() if name in choices}


def _arrange(
    mapped: MappedSource,
    layout: Layout,
    form: Form,
    recipe: Recipe,
    sparing: Sparing,
    problems: list[Problem],
) -> tuple[Arrangement, dict[str, str]]:
    """And what the cast has spared."""
    rows = translate(mapped, layout, form, problems)
    taken = {row.key for row in rows}
    fixed = tuple(each for each in constants(layout, mapped.identity.model, form) if each.key not in taken)
    weights, spared = cast(mapped, rows, recipe, sparing, problems)
    return Arrangement(layout, form, rows, weights, fixed), spared


def _sizes_that_work(after: Arrangement) -> str:
    """A second sentence for a refusal's headline, where the size that was asked for is not among them."""
    if not any(after.uneven(row, after.form.tp) for row in after.rows):
        return ""
    sizes = legal_tp(after)
    return f". This model shards across {either(sizes)} rank{'s' if len(sizes) > 1 else ''}."


def _split_problems(
    mapped: MappedSource, after: Arrangement, has_manifest: bool
) -> tuple[list[Problem], list[str]]:
    """Why the tensors cannot be merged or split as asked, and advice."""
    identity, before, tp, advice = mapped.identity, mapped.arrangement, after.form.tp, []
    problems: list[Problem] = [(row.key, fault) for row in after.rows if (fault := after.uneven(row, tp))]
    if after.form.ep > 1 and not (any(row.dealt for row in after.rows) or after.ep_groups > 1):
        reason = identity.obstacle or "Leave out --ep."
        return [f"{after.layout.name} has no expert-parallel plan for this model"], [reason]
    # No rule of the user's would help then, and the translation has said why.
    lacks_a_table = is_a_consumers(after.layout) and after.layout is not before.layout and not identity.model
    if identity.quantised and not (before.tp == after.tp == tp and before.form.pp == after.form.pp == 1):
        problems.append("quantised weights cannot be resharded without their scheme")
        advice.append(identity.obstacle)
    elif mapped.unknown and max(before.tp, tp) > 1 and not lacks_a_table:
        problems += [(key, f"{before.layout.name} has no rule for splitting it") for key in mapped.unknown]
        advice += [identity.obstacle, advice_on_rules(mapped.unknown)]
        if identity.family and before.layout is not after.layout:
            advice.append(f"With --split or --replicate, also give --layout {after.layout.name}.")
    if before.tp > 1 and before.layout is HF and not has_manifest and (mapped.faulty or mapped.unknown):
        advice.append("If these are transformers' own ranks, give --source-layout transformers.")
    return problems, advice


def _warnings(mapped: MappedSource, after: Arrangement, recipe: Recipe) -> Iterator[str]:
    model, old, new, remapped = (
        mapped.identity.model,
        mapped.arrangement.layout,
        after.layout,
        mapped.remapped,
    )
    strays = list(mapped.unknown)
    if model and new is not old:
        yield from dict.fromkeys([*old.variants.warnings(model), *new.variants.warnings(model)])
        if not new.extra_keys.are_ignored:
            strays = [row.key for row in after.rows if row.is_extra]
    written = {row.key for row in after.rows} if mapped.identity.family else set()
    if undone := [
        was for key, was in remapped.before_rename.items() if was in written and key not in written
    ]:
        yield f"--rename changes names that {new.name} then puts back: {some(undone)}"
    if model and strays:
        yield f"carried over as they are, with no place in {new.name}: {some(strays)}"
    if mapped.arrangement.tp != after.tp and (fused := _fused_and_split(after, recipe)):
        yield (
            f"--split takes no account of the parts of {some(fused)}, which look fused. Unless each block "
            "holds its share of every part, the model is wrong: give `parts` or `heads` in a layout file"
        )
    lost = [origin for origin, _ in remapped.values.values() if origin in remapped.left_out]
    if lost and not recipe.default_remap:
        yield f"cannot resume training without what is no tensor, which only DCP to DCP keeps: {some(lost)}"


def _fused_and_split(after: Arrangement, recipe: Recipe) -> list[str]:
    globs = [parse_split(rule)[0] for rule in recipe.split]
    plain = (row.key for row in after.rows if row.is_extra and row.split is not None and row.fused == 1)
    return [key for key in plain if any(matches(key, glob) for glob in globs) and looks_fused(key)]


def _row_problems(after: Arrangement, container: Format | None) -> list[Problem]:
    problems: list[Problem] = []
    by_rank = after.form.chunked and after.form.tp > 1 and after.layout.format != DCP.name
    for row in after.rows:
        dtypes = {after.weights[part].dtype for part in row.parts}
        if len(dtypes) > 1:
            problems.append((row.key, f"cannot fuse parts of {' and '.join(sorted(map(str, dtypes)))}"))
        elif container and (objection := container.objection(row.key, dtypes.pop(), after.stored_shape(row))):
            problems.append((row.key, objection))
        elif by_rank and row.fused > 1 and row.is_cut_by_part:
            problems.append(
                (row.key, "fused rank by rank, so its ranks are no chunks of one tensor; use --tp 1")
            )
    return problems

"""Finding out the identity of a checkpoint. What cannot be told is not guessed."""

from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.index.boxes import Shape
from shardflow.index.entries import Rank
from shardflow.index.tensors import is_chunked
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import DetectionHints, Layout, OwnRules
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.settings import SavedState, Settings
from shardflow.layouts.table import Form
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.conflicts import head_conflicts, setting_conflicts
from shardflow.mapping.derivation import family_of_ranks
from shardflow.mapping.detection import by_description, detect_layout
from shardflow.mapping.family_tables import live_table
from shardflow.mapping.geometry import measure_cosmos, whole_shapes
from shardflow.mapping.identity import Identity
from shardflow.mapping.obstacles import why_no_table
from shardflow.mapping.rank_evidence import check_views, expect_ranks, released_ranks, unknown_rank_count
from shardflow.mapping.rows import axes_of
from shardflow.mapping.table_use import always_applies, needs_a_table
from shardflow.mapping.tabulation import table
from shardflow.mapping.unpacking import sign_of_quantisation
from shardflow.models.built_in import built_in_model, tensors_of
from shardflow.models.configs import has_other_head, video2world
from shardflow.models.family import Family
from shardflow.models.model import Model
from shardflow.models.skeleton import UnknownModelError
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.source.sidecars import Description


def plain_form(source: Source, ranks: list[Rank]) -> Form:
    chunked = any(is_chunked(tensor) for tensor in ranks[0].values())
    return Form(len(ranks), source.pp, chunked, ep=source.ep)


def _hints(source: Source, ranks: list[Rank]) -> DetectionHints:
    form, model = plain_form(source, ranks), source.description.model
    return DetectionHints(
        ranks[0], source.files[0].name, form.tp, form.chunked, model.family if model else None
    )


def layout_of(source: Source, ranks: list[Rank], recipe: Recipe) -> Layout:
    return detect_layout(source, _hints(source, ranks), recipe)


def identify(source: Source, ranks: list[Rank], recipe: Recipe, by_any_table: bool = False) -> Identity:
    """`by_any_table` asks for a built-in table wherever there is one, whether the request needs it or not."""
    rank, form, hints = ranks[0], plain_form(source, ranks), _hints(source, ranks)
    layout = detect_layout(source, hints, recipe)
    if sign := sign_of_quantisation(source.description, rank):
        obstacle = f"It is quantised ({sign})."
        if not source.count_is_certain:  # packed shapes tell nothing
            raise unknown_rank_count(source, obstacle, by_model=False)
        return Identity(layout, form, None, source.description, obstacle=obstacle, quantised=True)

    if layout.own_rules:
        _check_own_rules(source, layout.name, layout.own_rules, ranks)
        return Identity(layout, form, None, source.description)

    if family := _known_family(source, layout, rank):
        origin = source.description.origin or "its manifest"
        identity = Identity(layout, form, None, source.description, origin, family=family)
        return _with_expert_ranks(identity, rank)

    saved = SavedState(
        source.url, source.description.settings_files, source.ranks[0], rank, form, source.virtual_stages
    )
    settings = layout.sidecars.read_settings(saved) if layout.sidecars else None
    by_any_table = by_any_table or needs_a_table(source, layout, form, recipe)
    identity = _as_described(source, layout, form, settings, recipe, by_any_table)
    count_is_known = check_views(source, ranks) or source.count_is_certain
    identity = _with_geometry(identity, source, ranks, count_is_known, by_any_table)
    if identity.model is None:
        obstacle = why_no_table(layout, source.stated_target, identity.description, settings, rank)
        if not count_is_known:
            raise unknown_rank_count(source, obstacle if layout.sidecars else "")
        return _without_table(identity, source, obstacle)
    form = replace(form, options=layout.variants.detect(hints, identity.model))
    model = layout.variants.configure(identity.model, recipe.layout_option)
    doubt = layout.sidecars.without_settings if layout.sidecars and not (settings or source.manifest) else ""
    identity = replace(identity, form=form, model=model, warnings=(doubt,) if doubt else ())
    return _with_expert_ranks(identity, rank)


def _check_own_rules(source: Source, name: str, rules: OwnRules, ranks: list[Rank]) -> None:
    if (needed := rules.ranks(ranks[0])) is None:
        raise RequestError(f"{source.url} has none of the keys by which {name} splits a model")
    check_views(source, ranks)
    expect_ranks(source, needed, " by the shapes of its attention")


def _known_family(source: Source, layout: Layout, rank: Rank) -> Family | None:
    """Only transformers' own ranks cannot be read without one."""
    description, manifest = source.description, source.manifest
    if layout is not TRANSFORMERS:
        return description.family if layout is HF and len(source.ranks) == 1 else None
    if family := (manifest and manifest.family) or description.family:
        return family
    config = description.config
    if config is None or (description.model and not has_other_head(config)):
        return None
    try:
        return family_of_ranks(config, rank)
    except UnknownModelError as error:
        raise RequestError(f"cannot read {source.url} as transformers' ranks", [str(error)]) from None


def _with_expert_ranks(identity: Identity, rank: Rank) -> Identity:
    """A rank that has only its share of the experts shows it by their number."""
    layout, form, family = identity.layout, replace(identity.form, ep=identity.form.tp), identity.family
    if form.tp == 1 or not layout.table.has_ep or layout.table.ep_adds_ranks:
        return identity
    entries = live_table(family, form, rank) if family else table(layout, identity.model, form)
    first = next((row for row, _ in entries if row.dealt and row.key in rank), None)
    return replace(identity, form=form) if first and rank[first.key].shape[:1] != (first.stack,) else identity


def _as_described(
    source: Source, layout: Layout, form: Form, settings: Settings | None, recipe: Recipe, by_any_table: bool
) -> Identity:
    """With the model of --model, a config or the layout's own settings, if the layout has a table for it."""
    description = source.description
    if recipe.model and not (settings or description.model or description.config):
        raise RequestError(
            f"{description.origin} is for another layout than {layout.name}, which {source.url} is in",
            advice="Give transformers' config.json, or for Cosmos a params.json with ffn_hidden_size.",
        )
    model, config = description.model, description.config
    is_meant = not (source.stated_source or layout.declaration or source.stated_target is PLAIN)
    if model is None and config and by_any_table and layout.holds(config["model_type"]):
        description = replace(description, model=built_in_model(config, description.origin))
    description = _with_settings(description, settings)
    model, origin = description.model, description.origin
    if model is not None and not layout.holds(model.family):
        if recipe.model and is_meant:
            raise RequestError(
                f"{origin} describes a {model.family} model, but {source.url} is in {layout.name}"
            )
        model = None
    if model is not None and not (by_any_table or always_applies(layout, model.family)):
        model = None
    return Identity(layout, form, model, description, origin)


def _with_geometry(
    identity: Identity, source: Source, ranks: list[Rank], count_is_known: bool, by_any_table: bool
) -> Identity:
    """A described model comes first, then the one in the source's manifest, then what the shapes tell."""
    layout, manifest = identity.layout, source.manifest
    recorded = manifest.model if manifest and manifest.layout == layout.name else None
    if recorded and not (
        layout.holds(recorded.family) and (by_any_table or always_applies(layout, recorded.family))
    ):
        recorded = None
    if identity.model is not None:
        if recorded is not None and _lies_by_head(layout, recorded, identity.form):
            headline = f"{identity.origin} disagrees with the manifest of {source.url}"
            _refuse(headline, head_conflicts(identity.model, recorded))
        shapes, _ = whole_shapes(layout, identity.model, ranks[0], 1)
        model = _fit_described(identity.model, source, identity.description, shapes, recorded, count_is_known)
        return replace(identity, model=model)
    if recorded is not None:
        return replace(identity, model=recorded, origin="its manifest")
    if layout.holds("cosmos") and not layout.declaration:
        measured = _from_shapes(layout, source, ranks, count_is_known)
        return replace(identity, model=measured, origin="its shapes", is_measured=True)
    return identity


def _without_table(identity: Identity, source: Source, obstacle: str) -> Identity:
    layout, description = identity.layout, identity.description
    if layout.detection.needs_description and not source.stated_source:
        # Its keys are a layout's that we know, so only a model's own code could take them for its own.
        description = source.description
        layout = by_description(source) if "auto_map" in (description.config or {}) else PLAIN
    return Identity(layout, identity.form, None, description, obstacle=obstacle)


def _with_settings(description: Description, settings: Settings | None) -> Description:
    """A config wins over the layout's own settings, but must agree with them where no shape would tell."""
    if settings is None:
        return description
    if settings.config is None:
        return replace(description, model=None)
    own, given = built_in_model(settings.config, settings.origin), description.model
    if given is None and description.config is None:
        return replace(
            description, origin=settings.origin, model=own, config=settings.config, translated=settings
        )
    problems = head_conflicts(given, own) if given and own else []
    problems += setting_conflicts(description.config, settings.stated) if given and description.config else []
    _refuse(f"{description.origin} disagrees with {settings.origin}", problems)
    return description


def _lies_by_head(layout: Layout, model: Model, form: Form) -> bool:
    return any(key.rotary or key.groups or key.repeat for key in layout.resolve(model, form).keys)


def _refuse(headline: str, problems: list[str]) -> None:
    if problems:
        raise RequestError(headline, problems)


def _fit_described(
    model: Model,
    source: Source,
    description: Description,
    shapes: dict[str, Shape],
    recorded: Model | None,
    count_is_known: bool,
) -> Model:
    """A config or preset, completed by what one rank's shapes and the source's manifest know."""
    if description.is_preset and "layers.{i}.cross.q" in shapes:
        model = video2world(model)  # NVIDIA's size keys, 4b and 12b, each cover two models
    out = tensors_of(model)["attention.out"]
    columns, share = (axes_of(out)[-1].length, shapes.get(out.name, (0,))[-1]) if out else (0, 0)
    if not count_is_known and share and columns % share == 0:
        expect_ranks(source, columns // share, f" by {description.origin}")
    if recorded is None:
        return model
    # A preset's rotary version is only a default, whereas a config's is the user's word.
    first, second = (recorded, model) if description.is_preset else (model, recorded)
    return replace(model, rope=first.rope or second.rope, qk_norm_order=recorded.qk_norm_order)


def _from_shapes(layout: Layout, source: Source, ranks: list[Rank], count_is_known: bool) -> Model | None:
    model = measure_cosmos(layout, ranks[0], len(ranks))
    if model is not None and (needed := released_ranks(model, len(ranks))) is not None:
        expect_ranks(source, needed, " to be a released Cosmos model (for another, give --model)")
        return replace(model, rope="v2")
    if not count_is_known:
        raise unknown_rank_count(source, "")
    return model

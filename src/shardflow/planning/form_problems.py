"""What a layout cannot be asked for, whatever the tensors are."""

from collections.abc import Iterator

from shardflow.formats import FORMATS, Format
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.table import Form
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.identity import Identity
from shardflow.models.configs import HF_FAMILIES
from shardflow.schema.recipe import Recipe
from shardflow.wording import count, either


def form_problems(
    mapped: MappedSource, layout: Layout, form: Form, recipe: Recipe, container: Format | None
) -> list[str]:
    return [
        *_of_options(layout, recipe, container),
        *_of_stages(mapped, layout, form, container),
        *_of_experts(mapped.identity, layout, form),
        *_of_ranks(mapped.identity, layout, form),
    ]


def _of_options(layout: Layout, recipe: Recipe, container: Format | None) -> Iterator[str]:
    choices = layout.variants.choices
    for key, value in recipe.layout_option.items():
        if key not in choices:
            yield f"--layout-option {key}: {layout.name} takes {either(choices) if choices else 'no options'}"
        elif value not in choices[key]:
            yield f"--layout-option {key}: expected {either(choices[key])}, found {value!r}"
    if container and container.name not in (layout.only_formats or FORMATS):
        yield f"{layout.name} is written only as {either(layout.only_formats)}, not as {container.name}"


def _of_stages(mapped: MappedSource, layout: Layout, form: Form, container: Format | None) -> Iterator[str]:
    identity, model = mapped.identity, mapped.identity.model
    if form.pp > 1 and layout.table.stages is None:
        staged = either(name for name, other in LAYOUTS.items() if other.table.stages)
        yield f"{layout.name} has no pipeline stages; --pp is for {staged}"
    elif form.pp > 1 and model and form.pp > model.layers:
        yield f"{count(model.layers, 'layer')} cannot fill {form.pp} stages"
    elif form.pp > 1 and container and not (form.chunked or layout.only_formats or layout.naming.has_stages):
        yield f"{layout.name} has stages only as {layout.format}, not as {container.name}"
    if model is None and not identity.quantised and max(form.pp, identity.form.pp) > 1:
        yield f"without a table, stages are neither joined nor made. {identity.obstacle}".strip()
    elif model is None and identity.family is None and identity.form.ep > 1:
        yield f"without a table, expert-parallel ranks are not joined. {identity.obstacle}".strip()


def _of_experts(identity: Identity, layout: Layout, form: Form) -> Iterator[str]:
    if form.ep == 1:
        return
    if not layout.table.has_ep:
        dealing = either(name for name, other in LAYOUTS.items() if other.table.has_ep)
        yield f"{layout.name} has no expert parallelism; --ep is for --layout {dealing}"
    elif layout.table.ep_adds_ranks:
        if (model := identity.model) is None:
            yield f"without a table, experts are not dealt out. {identity.obstacle}".strip()
        elif not model.experts or model.experts % form.ep:
            yield f"{count(model.experts, 'expert')} cannot be dealt to {form.ep} ranks"
    elif form.ep != form.tp:
        yield f"the experts lie on the ranks of --tp, so --ep {form.ep} needs --tp {form.ep}"


def _of_ranks(identity: Identity, layout: Layout, form: Form) -> Iterator[str]:
    model, family = identity.model, identity.family
    if form.tp == 1:
        return
    if model and layout is HF and not form.chunked and model.family not in HF_FAMILIES:
        yield f"hf has {model.family} models only on one rank"
    elif family and layout is HF:
        yield f"hf has {family.model_class} only on one rank; give --layout transformers"
    elif family and family.no_tp:
        yield family.no_tp

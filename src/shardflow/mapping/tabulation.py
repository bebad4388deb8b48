"""A layout's built-in or declared table, written out for one model."""

from collections.abc import Iterator
from dataclasses import replace

from shardflow.layouts.layout import Layout
from shardflow.layouts.table import Constant, Form
from shardflow.mapping.rows import Entry, Placing, write_out
from shardflow.models.built_in import tensors_of
from shardflow.models.model import Model


def table(layout: Layout, model: Model | None, form: Form) -> Iterator[Entry]:
    """The rows for the tensors that the model has. A tied table is listed under both its names."""
    if model is None:
        return iter(())
    stages = layer_stages(layout, model, form)
    placing = Placing(stages, layout.naming.local_layers is not None, layout.table.ep_adds_ranks)
    tensors = filter(None, tensors_of(model).values())
    return write_out(layout.name, tensors, layout.resolve(model, form).keys, form, placing)


def constants(layout: Layout, model: Model | None, form: Form) -> tuple[Constant, ...]:
    if model is None:
        return ()
    stages, resolved = layer_stages(layout, model, form), layout.resolve(model, form)
    every = (*resolved.constants, *layout.table.constants(resolved.keys, model, form))
    return tuple(replace(each, stage=stages[each.layer]) for each in every)


def layer_stages(layout: Layout, model: Model, form: Form) -> list[int]:
    shares = layout.table.stages(model.layers, form.pp) if layout.table.stages else [model.layers]
    return [stage for stage, share in enumerate(shares) for _ in range(share)]

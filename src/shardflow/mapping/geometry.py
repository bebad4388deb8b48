"""What a rank's shapes tell of its model."""

import re
from collections.abc import Mapping

from shardflow.index.boxes import Shape
from shardflow.index.entries import Rank
from shardflow.layouts.layout import Layout
from shardflow.layouts.table import Form
from shardflow.models.built_in import tensors_of
from shardflow.models.configs import PRESETS
from shardflow.models.model import MAX_LAYERS, Model

_ANY_COSMOS = PRESETS["cosmos-5b"]


def key_pattern(name: str, layout: Layout) -> re.Pattern[str]:
    """Matches a table's key in any layer and expert, with or without the layout's prefix."""
    optional = f"(?:{re.escape(layout.table.prefix)})?" if name.startswith(layout.table.prefix) else ""
    pieces = map(re.escape, re.split(r"\{[ie]\}", name.removeprefix(layout.table.prefix)))
    return re.compile(optional + "([0-9]{1,9})".join(pieces))


def whole_shapes(layout: Layout, model: Model, rank: Rank, tp: int) -> tuple[dict[str, Shape], int]:
    """The whole shape of each canonical tensor, taken from any one layer; and the number of layers.

    Only the family of the model counts. Fused parts are taken to be equally long."""
    model = _ANY_COSMOS if model.family == _ANY_COSMOS.family else model
    dims = {tensor.name: len(tensor.shape) for tensor in filter(None, tensors_of(model).values())}
    shapes: dict[str, Shape] = {}
    layers = 0
    for key in layout.resolve(model, Form()).keys:
        pattern = key_pattern(key.name, layout)
        for name, tensor in rank.items() if not key.experts else ():
            if match := pattern.fullmatch(name):
                layers = max(layers, int(match[1]) + 1 if match.groups() else 0)
                if tensor.shape and len(tensor.shape) == dims[key.holds[0]]:
                    shape = [n * tp if axis == key.split else n for axis, n in enumerate(tensor.shape)]
                    own = (shape[0] // len(key.holds), *shape[1:])
                    shapes = dict.fromkeys(key.holds, own) | shapes
    return shapes, layers


def measure_cosmos(layout: Layout, rank: Rank, tp: int) -> Model | None:
    """A Cosmos model from its shapes. The size of a head shows only in q_norm."""
    shapes, layers = whole_shapes(layout, _ANY_COSMOS, rank, tp)
    layer: Mapping[str, Shape] = {name.removeprefix("layers.{i}."): shape for name, shape in shapes.items()}
    try:
        (head_dim,), (queries, dim) = layer["attention.q_norm"], layer["attention.q"]
        keys, ffn = layer["attention.k"][0], layer["mlp.down"][1]
    except KeyError:
        return None
    if not head_dim or queries % head_dim or keys % head_dim or layers > MAX_LAYERS:
        return None
    embedding, head = (layer[name][0] if name in layer else 0 for name in ("embedding", "head"))
    return Model(
        "cosmos",
        layers=layers,
        dim=dim,
        heads=queries // head_dim,
        kv_heads=keys // head_dim,
        head_dim=head_dim,
        ffn=ffn,
        vocab=head or embedding,
        embedding_rows=embedding or head,
        context_dim=layer["cross.k"][1] if "cross.k" in layer else None,
        qk_norm=True,
    )

"""The diffusion models of Cosmos-Predict1 and Cosmos-Transfer1. Their keys keep their names, so a rule for
each ending does in place of a table."""

from collections.abc import Collection
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.index.entries import Rank
from shardflow.index.key_names import current_name
from shardflow.layouts import plain
from shardflow.layouts.cosmos import COSMOS
from shardflow.layouts.declaration import Rule
from shardflow.layouts.layout import Layout, OwnRules, Release, Selection, Variants
from shardflow.layouts.names import Envelope
from shardflow.layouts.table import Options
from shardflow.wording import count, some

_ATTENTION = {"to_q.0.weight": 0, "to_k.0.weight": 0, "to_v.0.weight": 0, "to_out.0.weight": 1}
_MLP = {"block.layer1.weight": 0, "block.layer2.weight": 1}
_EMA = "ema."


def _rule(key: str, rank: Rank, tp: int) -> Rule:
    """The norm of an attention's queries is as long as one head."""
    ending = next((ending for ending in _ATTENTION | _MLP if key.endswith(ending)), None)
    if ending is None:
        return Rule(split=None)
    split, shape = (_ATTENTION | _MLP)[ending], rank[key].shape
    norm = rank.get(key.removesuffix(ending) + "to_q.1.weight") if ending in _ATTENTION else None
    width = norm.shape[0] if norm and len(norm.shape) == 1 and len(shape) == 2 else 0
    heads = shape[split] * tp // width if width else 0
    return Rule(split=split, heads=(heads,) if heads else None)


def _ranks(rank: Rank) -> int | None:
    """All heads together are as wide as the model, so a whole output matrix is square."""
    shapes = (tensor.shape for key, tensor in rank.items() if key.endswith(".attn.to_out.0.weight"))
    match next(shapes, None):
        case (rows, columns) if columns and rows % columns == 0:
            return rows // columns
    return None


def _select(keys: Collection[str], options: Options) -> Selection:
    """The average of a weight is saved with dashes for its dots. What does not train has none."""
    averages = [key for key in keys if key.startswith(_EMA)]
    if options.get("weights") != "ema":
        warning = (
            f"left out the EMA, {count(len(averages), 'key')}: --layout-option weights=ema converts that"
        )
        return Selection(left_out=averages, warnings=[warning] if averages else [])
    names = {key: current_name(key.removeprefix(_EMA).replace("-", ".")) for key in averages}
    if not names:
        raise RequestError("--layout-option weights=ema cannot be done: the source has no EMA")
    if strays := [key for key, name in names.items() if name not in keys]:
        raise RequestError(
            "the EMA is not that of the model", [(key, "it has no such weight") for key in strays]
        )
    averaged = {*names, *names.values()}
    others = [key for key in keys if key not in averaged]
    warning = f"these have no EMA, and are as in the model: {some(others)}"
    return Selection(list(names.values()), names, [warning] if others else [])


def _merged_name(name: str, options: Options) -> str:
    return f"{name}_{'ema' if options.get('weights') == 'ema' else 'reg'}_model"


def _usage(release: Release) -> str:
    if release.format != "torch":
        return f"{plain.usage(release)}\nCosmos reads only --format torch."
    path = f"{release.folder}/{release.name}.pt"
    if release.tp == 1:
        return f"Cosmos inference and FSDP training read {path} as one state dict."
    return (
        f"Cosmos training: checkpoint.load_path={path}, tensor_model_parallel_size={release.tp}, "
        "checkpoint.load_training_state=False."
    )


COSMOS_DIFFUSION = Layout(
    "cosmos-diffusion",
    replace(
        COSMOS.naming,
        placeholder_fields={"grad_scaler": {}, "iteration": 0},
        envelope=Envelope("model", {"ema": None}),
    ),
    _usage,
    format="torch",
    own_rules=OwnRules(_rule, _ranks, _select, _merged_name),
    variants=Variants({"weights": ("regular", "ema")}, without_table=("weights",)),
)

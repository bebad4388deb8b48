"""Megatron-Core's GPT model, in its `torch` ranks or, with the layers stacked, as `torch_dist`."""

import re
from collections.abc import Iterator, Sequence

from shardflow.formats import torch_writer
from shardflow.index.dtypes import PICKLED
from shardflow.layouts import megatron_args, megatron_job
from shardflow.layouts.layout import Detection, DetectionHints, ExtraKeys, Layout, Table, Variants
from shardflow.layouts.names import Envelope, Naming
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.table import Constant, Form, Options
from shardflow.models.family import Key, in_layer
from shardflow.models.model import Model

_FIRST_ATTENTION = re.compile(
    r"(model[0-9]+\.)?decoder\.layers\.(0\.)?self_attention\.linear_(qkv|kv_up_proj)\.weight"
)
_RANK = re.compile(
    r"mp_rank_(?P<rank>[0-9]{2,6})(?:_(?P<stage>[0-9]{3,6}))?(?:_(?P<expert>[0-9]{3,6}))?/model_optim_rng\.pt"
)


def _extra_state(keys: Sequence[Key], model: Model, form: Form) -> list[Constant]:
    """All that a strict load of torch_dist asks for, under either layer spec."""
    if not form.chunked:
        return []
    modules = [
        key for key in keys if key.layers and key.name.endswith(".weight") and "router" not in key.name
    ]
    items = [item for key in modules for item in _items(key)]
    items.append(("decoder.final_layernorm._extra_state/shard_0_1", model.layers - 1))
    data = torch_writer.small([None])
    return [Constant(name, PICKLED, (len(data),), data, "empty", layer) for name, layer in items]


def _items(key: Key) -> Iterator[tuple[str, int]]:
    """A module has one for each layer and expert, named for its place among those that the key stacks."""
    size = ".".join(map(str, key.leading or [1]))
    for layer in key.layers:
        module = in_layer(key.name, layer).removesuffix(".weight")
        for expert in range(key.experts or 1):
            place = [layer] * key.stacks_layers + [expert] * key.stacks_experts
            yield f"{module}._extra_state/shard_{'.'.join(map(str, place or [0]))}_{size}", layer


def _detect(hints: DetectionHints, model: Model) -> Options:
    options: dict[str, str] = {}
    if hints.has(".linear_kv_up_proj.weight"):
        options |= {"spec": "local"} if hints.has(".kv_layernorm.weight") else {}
    elif hints.has(".input_layernorm.weight"):
        options["norms"] = "apart"
    elif model.experts and not hints.has(".pre_mlp_layernorm.weight"):
        options["norms"] = "fused"
    options |= {"experts": "grouped"} if hints.has(".experts.linear_fc1.weight0") else {}
    return options | ({"numbered": "yes"} if hints.has(".0.self_attention.linear_proj.weight") else {})


def _iteration_folder(text: str) -> str | None:
    if re.fullmatch("[0-9]+", text):
        return megatron_job.iteration_folder(int(text))
    return text if text == "release" else None


def _rank_file(rank: int, *others: int | None) -> str:
    numbers = "".join(f"_{number:03}" for number in others if number is not None)
    return f"mp_rank_{rank:02}{numbers}/model_optim_rng.pt"


MEGATRON = Layout(
    "megatron",
    Naming(
        patterns=(_RANK,),
        rank_folder=re.compile(r"mp_rank_[0-9]{2,6}(?:_[0-9]{3,6})*"),
        pointer=megatron_job.TRACKER,
        pointed=_iteration_folder,
        folder="release/",
        local_layers=re.compile(r"(?<=decoder\.layers\.)[0-9]{1,6}(?=\.)"),
        local_experts=re.compile(
            r"(?:(?<=\.local_experts\.)|(?<=\.experts\.linear_fc[12]\.weight))[0-9]{1,6}"
        ),
        by_mesh=_rank_file,
        envelope=Envelope("model", megatron_job.COUNTERS),
    ),
    megatron_job.usage,
    format="dcp",
    only_formats=("dcp", "torch"),
    table=Table(
        has_file=True,
        constants=_extra_state,
        stages=megatron_job.stage_layers,
        has_ep=True,
        ep_adds_ranks=True,
    ),
    extra_keys=ExtraKeys(training_state=("optimizer.*", "chained_*.optimizer.*")),
    variants=Variants(
        {"spec": ("transformer_engine", "local"), "experts": ("sequential", "grouped")},
        _detect,
        are_kept=False,
    ),
    detection=Detection(
        lambda hints: any(map(_FIRST_ATTENTION.fullmatch, hints.rank)),
        "Its keys are Megatron's, but no `args` tell its heads. Give a config.json with --model.",
    ),
    sidecars=Sidecars(
        needs_config=True,
        settings_files=(megatron_job.COMMON,),
        read_settings=megatron_args.settings,
        without_settings=megatron_args.UNCHECKED,
        make_files=megatron_job.sidecar_files,
    ),
)

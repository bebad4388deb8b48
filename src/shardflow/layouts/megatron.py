"""Megatron-Core's GPT model, in its `torch` ranks or, with the layers stacked, as `torch_dist`."""

import re
from collections.abc import Sequence

from shardflow.formats import torch_writer
from shardflow.index.dtypes import PICKLED
from shardflow.layouts import megatron_args
from shardflow.layouts.layout import Detection, DetectionHints, ExtraKeys, Layout, Table, Variants
from shardflow.layouts.names import Naming
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.table import Constant, Form, Options
from shardflow.models.family import Key
from shardflow.models.model import Model

_FIRST_QKV = re.compile(r"(model[0-9]+\.)?decoder\.layers\.(0\.)?self_attention\.linear_qkv\.weight")


def _extra_state(keys: Sequence[Key], model: Model, form: Form) -> list[Constant]:
    """All that a strict load asks for, under either layer spec."""
    modules = [key.name for key in keys if key.layers and key.name.endswith(".weight")]
    layers, data = model.layers, torch_writer.small([None])
    names = {
        f"{name.removesuffix('.weight').replace('.{i}', '')}._extra_state/shard_{layer}_{layers}": layer
        for name in modules
        for layer in range(layers)
    } | {"decoder.final_layernorm._extra_state/shard_0_1": layers - 1}
    items = [Constant(name, PICKLED, (len(data),), data, "empty", layer) for name, layer in names.items()]
    return items if form.chunked else []


def _detect(hints: DetectionHints, model: Model) -> Options:
    options = {"spec": "local"} if hints.has(".input_layernorm.weight") else {}
    return options | ({"numbered": "yes"} if hints.has(".0.self_attention.linear_qkv.weight") else {})


def _iteration_folder(text: str) -> str | None:
    if re.fullmatch("[0-9]+", text):
        return f"iter_{int(text):07}"
    return text if text == "release" else None


MEGATRON = Layout(
    "megatron",
    Naming(
        patterns=(
            re.compile(r"mp_rank_(?P<rank>[0-9]{2,6})(?:_(?P<stage>[0-9]{3,6}))?/model_optim_rng\.pt"),
        ),
        rank_folder=re.compile(r"mp_rank_[0-9]{2,6}(?:_[0-9]{3,6})*"),
        pointer=megatron_args.TRACKER,
        pointed=_iteration_folder,
        folder="release/",
        local_layers=re.compile(r"(?<=decoder\.layers\.)[0-9]{1,6}(?=\.)"),
    ),
    megatron_args.usage,
    format="dcp",
    only_formats=("dcp",),
    table=Table(has_file=True, constants=_extra_state, stages=megatron_args.stage_layers),
    extra_keys=ExtraKeys(training_state=("optimizer.*", "chained_*.optimizer.*")),
    variants=Variants(detect=_detect),
    detection=Detection(
        lambda hints: any(map(_FIRST_QKV.fullmatch, hints.rank)),
        "Its keys are Megatron's, but no `args` tell its heads. Give a config.json with --model.",
    ),
    sidecars=Sidecars(
        needs_config=True,
        settings_files=(megatron_args.COMMON,),
        read_settings=megatron_args.settings,
        without_settings=megatron_args.UNCHECKED,
        make_files=megatron_args.sidecar_files,
    ),
)

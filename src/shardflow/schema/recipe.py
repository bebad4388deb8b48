"""The validated request: the same for the command line, Python and Prefect."""

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
)

from shardflow.errors import RequestError
from shardflow.parallel_dims import ParallelDims
from shardflow.schema import values
from shardflow.schema.options import Option, declared_options, option
from shardflow.wording import suggestion

# Who takes an option. Each of the first four is named for the command that it adds to the one before.
_CONVERT = {"convert", "sweep"}
_LOAD = _CONVERT | {"load"}
_INSPECT = _LOAD | {"inspect"}
_COMPARE = _INSPECT | {"compare"}
_PUBLISHING = _CONVERT | {"shard", "merge"}
_TWO_SIDED = _CONVERT | {"verify", "compare"}
_COMPUTING = _LOAD | _PUBLISHING | _TWO_SIDED

# The panels of --help. Each declares an option from its default, title, metavar and commands.
_output = partial(option, panel="Output")
_computed = partial(option, panel="Computing new values, in this order")
_mesh = partial(option, panel="The rest of the mesh, for DCP")
_source = partial(option, panel="Reading the source")
_keys = partial(option, panel="Keys")
_storage = partial(option, panel="Storage", shapes_output=False, secret=True)
_running = partial(option, panel="Running", shapes_output=False)


class Recipe(BaseModel):
    """Fields are named like the options of `shardflow convert`. Bad ones raise RequestError."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True
    )

    source: values.Url = Field(repr=False)
    dest: values.Url | None = Field(None, repr=False)
    tp: values.Ranks = _output(1, "Tensor-parallel ranks", "N", _LOAD)
    """How many tensor-parallel ranks to write. A sharded source is merged on the way."""
    layout: values.LayoutValue | None = _output(
        None, "Layout", "NAME|FILE", _LOAD, secret=True, default_text="the source's"
    )
    """What the consumer expects: hf, transformers, vllm, sglang, meta, torchtitan, megatron, cosmos,
    cosmos-te, cosmos-diffusion, plain, or a layout file of your own."""
    format: values.FormatValue | None = _output(
        None, "Format", "NAME", _CONVERT, default_text="the layout's, else the source's"
    )
    """The container: torch, safetensors or dcp. Or deepspeed, a Universal Checkpoint of training state."""
    model: values.Url | None = _source(
        None, "Model", "MODEL", _COMPARE, shapes_output=False, secret=True, default_text="detected"
    )
    """A preset such as cosmos-4b, a config.json, Meta's or Cosmos's params.json, or a model folder or hf://
    repo, which also supplies the tokenizer."""
    name: values.Name | None = _output(
        None, "Release name", "NAME", {"convert"}, default_text="the source's stem"
    )
    """Names the manifest, and the files where the layout allows."""
    dtype: values.DTypeValue | None = _output(None, "Data type", "NAME", _LOAD, default_text="unchanged")
    """Cast floating-point tensors to bfloat16, float16, float32 or float64."""
    keep_dtype: values.Globs = _output((), "Keep data type", "GLOB", _LOAD)
    """Keys that keep their data type when the others are cast or quantised."""
    require_finite: bool = _output(
        False, "Require finite weights", "", _CONVERT, shapes_output=False, negation="allow-non-finite"
    )
    """Publish nothing that holds NaN or infinity. Otherwise they are counted and warned of."""
    source_layout: values.LayoutValue | None = _source(
        None, "Source layout", "NAME|FILE", _INSPECT, secret=True, default_text="detected"
    )
    """The layout that the source is in, or the layout file by which it was cut."""
    source_tp: values.Ranks | None = _source(None, "Source ranks", "N", _INSPECT, default_text="detected")
    """Read the source's rank files, and expect this many ranks on each stage."""
    layout_option: values.Variants = _output({}, "Layout options", "KEY=VALUE", _LOAD)
    """A variant of the layout, such as rope=v1."""
    default_remap: bool = _keys(True, "Default remap", "", _INSPECT)
    """Strip wrappers, update legacy names and drop training state."""
    select: values.Text | None = _keys(None, "Select", "PREFIX", _COMPARE)
    """Keep only the keys under this prefix, and strip it."""
    drop: values.Globs = _keys((), "Drop", "GLOB", _COMPARE)
    """Leave out the keys that match a glob."""
    rename: values.Renames = _keys((), "Rename", "REGEX=NEW", _COMPARE)
    """Rename keys. Rules apply in order."""
    split: values.Splits = _keys((), "Split", "GLOB:DIM", _COMPARE)
    """Split along a dimension the keys that the layout does not know."""
    replicate: values.Globs = _keys((), "Replicate", "GLOB", _COMPARE)
    """Copy to every rank the keys that the layout does not know."""
    replicas: values.ReplicasValue = _source(
        "exact", "Differing copies", "exact|first|mean", _LOAD | {"merge"}
    )
    """If copies differ between source ranks: exact refuses, first takes rank 0's, mean averages."""
    max_file_size: values.Size = _output(5_000_000_000, "Largest file", "SIZE", _CONVERT, default_text="5GB")
    """A file with more tensor data is written in parts. For safetensors on one rank, vLLM and SGLang."""
    device: values.Device = _running("auto", "Device", "auto|cpu|cuda[:N]", _COMPUTING)
    """Where slicing, permuting, casting and comparing run. auto takes CUDA where there is one."""
    memory: values.Memory = _running(
        512 << 20, "Memory", "SIZE", _COMPUTING | {"audit"}, default_text="512MiB"
    )
    """The budget for all buffers, such as 2GiB."""
    staging: values.Url | None = _storage(None, "Staging folder", "URL", _CONVERT)
    """Write and verify here, then upload once. Without it, files are staged inside the destination."""
    source_option: values.StorageOptions = _storage({}, "Source options", "KEY=VALUE", _COMPARE | {"verify"})
    """For the source's fsspec driver, such as profile=NAME."""
    dest_option: values.StorageOptions = _storage({}, "Destination options", "KEY=VALUE", _TWO_SIDED)
    """For the release's fsspec driver."""
    overwrite: bool = _output(False, "Overwrite", "", _PUBLISHING, shapes_output=False)
    """Replace a release or files that already have these names in the destination."""
    dry_run: bool = _running(False, "Dry run", "", _PUBLISHING)
    """Only show the plan: the files, their exact sizes, the passes and each key's rule. No weight is read,
    and nothing is written."""
    companion: values.Urls = _output((), "Companions", "URL", _CONVERT, secret=True)
    """Publish a tokenizer folder, or any file, with the weights."""
    dp_shard: values.Shards = _mesh(1, "FSDP shards", "N", _CONVERT)
    """How many FSDP shards to write. Above 1, the format is DCP. -1 takes the ranks that the world size
    leaves over."""
    dp_replicate: values.Ranks = _mesh(1, "Data-parallel replicas", "N", _CONVERT)
    """How many data-parallel replicas the training job has. Only for DCP."""
    cp: values.Ranks = _mesh(1, "Context-parallel ranks", "N", _CONVERT)
    """How many context-parallel ranks the training job has. FSDP shards over these too. Only for DCP."""
    world_size: values.World | None = _mesh(
        None, "World size", "N", _CONVERT, shapes_output=False, default_text="the product of the degrees"
    )
    """How many ranks the training job has in all. Only for DCP."""
    pp: values.Ranks = _output(1, "Pipeline stages", "N", _LOAD)
    """How many pipeline stages to divide the layers among. For vllm, sglang, torchtitan and megatron."""
    cluster: values.Cluster | None = _running(None, "Ray cluster", "ADDRESS|local", _CONVERT)
    """Spread the work over a Ray cluster, such as ray://head:10001 or local. It runs as a Prefect flow."""
    verify: values.VerifyValue = _running("auto", "Confirm the stored bytes", "auto|readback", _CONVERT)
    """readback reads every staged file back. auto confirms each window as it is written, where it can."""
    ep: values.Ranks = _output(1, "Expert-parallel ranks", "N", _LOAD)
    """How many ranks share out the experts, each taking whole ones. In transformers, vllm and sglang it must
    equal the tensor-parallel ranks. In megatron it multiplies them."""
    dequantize: bool = _computed(False, "Dequantize", "", _LOAD)
    """Turn quantised weights into plain ones, of the data type that you ask for, or else of the config's."""
    average_with: values.Urls = _computed((), "Average with", "URL", _LOAD | {"verify"}, secret=True)
    """Average the source with another checkpoint of the same model, in any format, layout and mesh."""
    average_weights: values.Weights = _computed(
        (), "Weights of the average", "W,W,...", _LOAD, default_text="equal"
    )
    """The source's weight, and then one for each of the others, as in 2,1,1."""
    adapter: values.Urls = _computed((), "LoRA adapters", "URL", _LOAD | {"verify"}, secret=True)
    """Merge a peft LoRA folder into the weights. For a checkpoint with its adapters inside, name their
    adapter_config.json."""
    quantize: values.QuantizeValue | None = _computed(
        None, "Quantize", "fp8-block|fp8-channel", _LOAD, default_text="no"
    )
    """Write the language model's matrices in FP8, with a scale for each 128x128 block or for each row."""
    training_state: bool = _output(False, "Training state", "", _CONVERT)
    """Carry the optimizer, the scheduler and the step too, so that the run can resume from the release."""
    global_batch_size: values.Samples | None = _output(None, "Global batch size", "N", _CONVERT)
    """For training state into megatron: the samples in each step so far, which its scheduler counts."""
    min_lr: values.Rate | None = _output(None, "Lowest learning rate", "RATE", _CONVERT)
    """For training state into megatron: where the schedule ends. Its optimizer's state holds that."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{key: value for key, value in fields.items() if value is not None})
        except ValidationError as error:
            raise RequestError("the request is not valid", map(_explain, error.errors())) from None
        mesh = self.mesh
        if mesh.world_size > values.MAX_WORLD:
            raise RequestError(f"the mesh has {mesh.world_size:,} ranks; the limit is {values.MAX_WORLD:,}")
        if mesh.world_size > mesh.tp * mesh.pp and self.format not in (None, "dcp"):
            raise RequestError(
                f"only --format dcp has dp_shard, dp_replicate and cp; {self.format} has only tp and pp"
            )
        self._check_weights()
        self._check_training_state()

    def _check_training_state(self) -> None:
        if self.format == "deepspeed" and not self.training_state:
            problem = "format: deepspeed needs training_state"
        elif self.training_state and (self.has_formulas or self.replicas == "mean"):
            problem = "training_state: an optimizer's state does not fit weights that are computed anew"
        elif self.training_state and not self.default_remap:
            problem = "training_state: it needs default_remap"
        elif not self.training_state and (self.global_batch_size, self.min_lr) != (None, None):
            problem = "global_batch_size and min_lr mean nothing without training_state"
        else:
            return
        raise RequestError("the request is not valid", [problem])

    def _check_weights(self) -> None:
        given, needed = len(self.average_weights), len(self.average_with) + 1
        if given and needed == 1:
            problem = "means nothing without average_with"
        elif given and given != needed:
            problem = f"expected {needed} numbers, the source's first, found {given}"
        elif given and not any(self.average_weights):
            problem = "they are all zero"
        else:
            return
        raise RequestError("the request is not valid", [f"average_weights: {problem}"])

    @property
    def has_formulas(self) -> bool:
        """Whether it asks for other values than the source's, beyond a cast."""
        return bool(self.dequantize or self.average_with or self.adapter or self.quantize)

    @property
    def mesh(self) -> ParallelDims:
        return ParallelDims(
            self.dp_replicate, self.dp_shard, self.cp, self.tp, self.pp, self.world_size or -1
        )


OPTIONS = declared_options(Recipe)


def options_of(command: str) -> dict[str, Option]:
    return {name: declared for name, declared in OPTIONS.items() if command in declared.commands}


def refuse_output_options(call: str, names: Iterable[str]) -> None:
    """For a call that only reads: accepting one would promise something that does not happen."""
    output_only = {"dest", *OPTIONS} - options_of("load").keys()
    if unusable := sorted(output_only.intersection(names)):
        raise RequestError(f"{call} publishes nothing, so it takes no {' or '.join(unusable)}")


def _explain(fault: Mapping[str, Any]) -> str:
    field = str(fault["loc"][0])
    if fault["type"] == "extra_forbidden":
        return f"{field}: unknown field{suggestion(field.lower(), Recipe.model_fields)}"
    if fault["type"] == "missing":
        return f"{field}: required"
    message = fault["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    quotable = fault["type"] in (
        "literal_error",
        "int_parsing",
        "float_parsing",
        "bool_parsing",
        "greater_than_equal",
    )
    return f"{field}: {message}" + (f", found {fault['input']!r}" if quotable else "")


def overridden(fields: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags win field by field, and KEY=VALUE options key by key: adding a secret on the command line must
    not lose the recipe's endpoint."""
    merged = {**fields} | {name: value for name, value in flags.items() if value is not None}
    for field in (name for name, declared in OPTIONS.items() if declared.default == {}):
        with contextlib.suppress(ValueError):  # Recipe will say what is wrong
            old, new = values.pairs_of(fields.get(field)), values.pairs_of(flags.get(field))
            if isinstance(old, dict) and isinstance(new, dict):
                merged[field] = old | new
    return merged

"""A quantised checkpoint seen as a plain one, so that tables, configs and formulas apply to it."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardflow.errors import RequestError
from shardflow.index.dtypes import CASTABLE, DTYPES, DType
from shardflow.index.entries import Rank
from shardflow.index.key_names import is_quantised_part
from shardflow.index.tensors import Dequantised, OnDisk
from shardflow.layouts.settings import SettingsFile
from shardflow.layouts.table import Constant
from shardflow.layouts.vllm import unset_scale
from shardflow.mapping.matrices import with_matrices
from shardflow.mapping.references import skeleton_for
from shardflow.mapping.remap import Remapped
from shardflow.models.configs import Config
from shardflow.models.quantisation import schemes_of
from shardflow.source.fetched import Source
from shardflow.source.sidecars import MODELOPT_FILE, QUANTISER_FILES, Description, with_config
from shardflow.wording import Problem, some

_ATTENTION_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")
_GPTQ_FORMAT = ("checkpoint_format", "format")
_VLLM_SCALE = re.compile(r"\.attn\.(q|k|v|prob)_scale$")


@dataclass(frozen=True)
class Quantisation:
    """What the plain view leaves out."""

    settings: Config
    description: Description
    """As the source has it."""
    dtype: DType
    """Of the model."""
    origins: Mapping[Dequantised, tuple[str, ...]]
    """The source's names for the tensors of each of the first rank's matrices."""
    attention_scales: Remapped
    """For a quantised KV cache."""
    idle_biases: Remapped
    """AutoGPTQ gives every layer a bias. Where the model has none, it must be zero."""
    is_kept: bool = False
    """The matrices are written as they are stored, and not dequantised."""

    @property
    def schemes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(matrix.scheme.name for matrix in self.origins))

    @property
    def unset_scales(self) -> list[Constant]:
        tensors = self.attention_scales.ranks[0].items()
        return [unset_scale(key, tensor.dtype) for key, tensor in tensors if _VLLM_SCALE.search(key)]


def sign_of_quantisation(description: Description, rank: Rank) -> str:
    if scales := list(filter(is_quantised_part, rank)):
        return some(scales, 2)
    return (
        "quantization_config in its config" if (description.config or {}).get("quantization_config") else ""
    )


def unpack(source: Source, remapped: Remapped) -> tuple[Source, Remapped, Quantisation]:
    """Raises RequestError unless every quantised tensor is understood."""
    description = source.description
    settings, origin = stated_settings(source)
    schemes = schemes_of(settings, origin)
    apart = {
        key: remapped.origins[key]
        for key, tensor in remapped.ranks[0].items()
        if _ATTENTION_SCALE.search(key) and math.prod(tensor.shape) == 1 and tensor.dtype.castable
    }
    attention = Remapped([{key: rank[key] for key in apart} for rank in remapped.ranks], apart)
    problems: list[Problem] = []
    others = ({key: tensor for key, tensor in rank.items() if key not in apart} for rank in remapped.ranks)
    ranks = [with_matrices(rank, schemes, problems) for rank in others]
    if problems := list(dict.fromkeys(problems)):
        raise RequestError(f"the tensors of {source.url} do not fit the quantisation in {origin}", problems)

    slots = {
        tensor: tuple(remapped.origins[slot.key_for(key)] for slot in tensor.scheme.slots)
        for key, tensor in ranks[0].items()
        if isinstance(tensor, Dequantised)
    }
    origins = {
        key: slots[tensor][0] if isinstance(tensor, Dequantised) else remapped.origins[key]
        for key, tensor in ranks[0].items()
    }
    idle = _idle_biases(description, settings, ranks[0])
    biases = Remapped(
        [{key: rank.pop(key) for key in idle if key in rank} for rank in ranks],
        {key: origins.pop(key) for key in idle},
    )
    dropped = {name for key in remapped.dropped for each in schemes if (name := each.slots[0].matrix_of(key))}
    plain = replace(remapped, ranks=ranks, origins=origins, dropped=remapped.dropped | dropped)
    quantisation = Quantisation(
        settings, description, model_dtype(description, ranks[0]), slots, attention, biases
    )
    return replace(source, description=_without_quantisation(description)), plain, quantisation


def _idle_biases(description: Description, settings: Config, rank: Rank) -> list[str]:
    biases = [key for key in rank if isinstance(rank.get(key.removesuffix("bias") + "weight"), Dequantised)]
    if not biases or str(settings.get("quant_method")).lower() != "gptq":
        return []
    model = skeleton_for(description, rank)
    return [
        key
        for key in biases
        if model and not model.has(key) and model.has(key.removesuffix("bias") + "weight")
    ]


def stated_settings(source: Source) -> tuple[Config, str]:
    """And where they stand."""
    description = source.description
    stated, file = (description.config or {}).get("quantization_config"), description.quantiser_file
    if isinstance(stated, dict) and stated:
        return _with_gptq_format(stated, file, description.origin), description.origin
    if file is None:
        advice = "Give the quantised model's config with --model."
        raise RequestError(f"{source.url} is quantised, but no quantization_config says how", advice=advice)
    if not file.url.endswith(MODELOPT_FILE):
        return {"quant_method": "gptq" if "desc_act" in file.json else "awq", **file.json}, file.url
    inner = file.json.get("quantization")
    return {"quant_method": "modelopt", **(inner if isinstance(inner, dict) else file.json)}, file.url


def _with_gptq_format(stated: Config, file: SettingsFile | None, origin: str) -> Config:
    """The quantiser's own file may be the only one to tell it."""
    own = {name: file.json[name] for name in _GPTQ_FORMAT if name in file.json} if file else {}
    if file and any(
        str(stated.get(name, value)).lower() != str(value).lower() for name, value in own.items()
    ):
        raise RequestError(f"{origin} and {file.url} disagree on the format of the quantised weights")
    return {**own, **stated} if str(stated.get("quant_method")).lower() == "gptq" else stated


def _without_quantisation(description: Description) -> Description:
    sidecars = {name: file for name, file in description.sidecars.items() if name not in QUANTISER_FILES}
    description = replace(description, sidecars=sidecars, quantiser_file=None)
    if "quantization_config" not in (description.config or {}):
        return description
    return with_config(description, _without_settings(description.config or {}))


def _without_settings(config: Config) -> Config:
    return {
        name: _without_settings(value) if isinstance(value, dict) and "model_type" in value else value
        for name, value in config.items()
        if name != "quantization_config"
    }


def model_dtype(description: Description, rank: Rank) -> DType:
    config = description.config or {}
    parts = [config, *(part for part in (config.get("text_config"),) if isinstance(part, dict))]
    stated = (part.get(field) for part in parts for field in ("dtype", "torch_dtype"))
    return next((DTYPES[name] for name in stated if name in CASTABLE), None) or commonest_float(rank)


def commonest_float(rank: Rank) -> DType:
    sizes = Counter[DType]()
    for tensor in rank.values():
        if isinstance(tensor, OnDisk) and tensor.dtype.castable:
            sizes[tensor.dtype] += math.prod(tensor.shape)
    return max(sizes, key=sizes.__getitem__, default=DTYPES["bfloat16"])

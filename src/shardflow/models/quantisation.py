"""The schemes that a `quantization_config` stands for. What is not understood is refused by name."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from shardflow.errors import RequestError
from shardflow.index.dtypes import CASTABLE, DType
from shardflow.index.schemes import WHOLE, Coding, Scheme, Slot
from shardflow.models.configs import Config, Size
from shardflow.wording import either, field_faults, one_line

_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_GroupSize = Size | Literal[-1]

_E4M3 = ("float8_e4m3fn",)
_POWERS_OF_TWO = ("uint8", "float8_e8m0fnu")
_FLOATS = tuple(name for name in CASTABLE if name != "float64")
_FP8_VALUES = Slot("values", "{key}", _E4M3, (1, 1))
_INPUT_SCALE = Slot("activations", "{stem}input_scale", _FLOATS, optional=True)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


class _BlockFp8(BaseModel):
    weight_block_size: tuple[Size, Size]
    expert_dtype: Literal["fp8"] | None = None


class _Gptq(BaseModel):
    bits: Literal[4]
    group_size: _GroupSize
    desc_act: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"] | None, _Lower] = None
    format: Annotated[Literal["gptq", "gptq_v2"] | None, _Lower] = None
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[Annotated[str, Field(pattern="^-:")], Any] | None = None
    """Only rules that leave modules unquantised."""
    rotation: None = None
    adapter: None = None


class _Awq(BaseModel):
    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: Literal[True] = True
    version: Annotated[Literal["gemm"], _Lower] = "gemm"
    format: Annotated[Literal["gemm"] | None, _Lower] = None
    backend: Annotated[Literal["autoawq", "auto"] | None, _Lower] = None


class _ModelOpt(BaseModel):
    quant_algo: Literal["NVFP4"]
    group_size: Literal[16] | None = None
    pre_quant_scale: Literal[False] | None = None


class _Weights(BaseModel):
    num_bits: Literal[4, 8]
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"]
    group_size: _GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: Literal["weight", "static", False] | None = None
    """These two reorder only while calibrating."""


class _Group(BaseModel):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedTensors(BaseModel):
    format: str
    config_groups: dict[str, _Group]
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict[str, Any], Field(max_length=0)] | None = None


def schemes_of(settings: Config, origin: str) -> list[Scheme]:
    """Each matrix is in one of them, which its tensors tell."""
    method = settings.get("quant_method")
    try:
        if not isinstance(method, str) or method.lower() not in _METHODS:
            raise ValueError(f"quant_method: expected {either(_METHODS)}, found {one_line(repr(method), 60)}")
        json.dumps(
            settings, allow_nan=False, ensure_ascii=False
        ).encode()  # a manifest must be able to hold them
        return list(dict.fromkeys(_METHODS[method.lower()](settings)))
    except ValidationError as error:
        problems = [
            text if fault["type"] == "missing" else f"{text}, found {one_line(repr(fault['input']), 60)}"
            for fault, text in zip(error.errors(), field_faults(error.errors(), ()), strict=True)
        ]
    except ValueError as error:
        problems = [str(error)]
    raise RequestError(f"the quantisation in {origin} is not one that shardflow knows", problems)


def _block_fp8(settings: Config) -> list[Scheme]:
    block = _BlockFp8.model_validate(settings).weight_block_size
    scales = Slot("scales", "{key}_scale_inv", (*_FLOATS, *_POWERS_OF_TWO), block)
    return [Scheme(f"block FP8 ({block[0]}x{block[1]})", "e4m3", (_FP8_VALUES, scales, _INPUT_SCALE))]


def _groups_text(size: int) -> str:
    return "per channel" if size == WHOLE else f"groups of {size}"


def _gptq(settings: Config) -> list[Scheme]:
    stated = _Gptq.model_validate(settings)
    if len(formats := {stated.checkpoint_format, stated.format} - {None}) > 1:
        raise ValueError("checkpoint_format and format disagree")
    size = max(stated.group_size, WHOLE)
    is_scattered = stated.desc_act and size != WHOLE
    rows = WHOLE if is_scattered else size
    slots = (
        Slot("values", "{stem}qweight", ("int32",), (8, 1), packed=0),
        Slot("scales", "{stem}scales", _FLOATS, (rows, 1)),
        Slot("zeros", "{stem}qzeros", ("int32",), (rows, 8), packed=1),
        Slot("groups", "{stem}g_idx", ("int32",), (1, WHOLE))
        if is_scattered
        else Slot("order", "{stem}g_idx", ("int32",), optional=True),
    )
    name = f"GPTQ (4 bits, {_groups_text(size)}{', desc_act' * is_scattered})"
    return [Scheme(name, "uint4", slots, zero=0 if "gptq_v2" in formats else 1, transposed=True)]


def _awq(settings: Config) -> list[Scheme]:
    size = max(_Awq.model_validate(settings).group_size, WHOLE)
    slots = (
        Slot("values", "{stem}qweight", ("int32",), (1, 8), packed=1),
        Slot("scales", "{stem}scales", _FLOATS, (size, 1)),
        Slot("zeros", "{stem}qzeros", ("int32",), (size, 8), packed=1),
    )
    return [
        Scheme(f"AWQ (4 bits, {_groups_text(size)})", "uint4", slots, transposed=True, places=_AWQ_PLACES)
    ]


def _mxfp4(settings: Config) -> list[Scheme]:
    slots = (
        Slot("values", "{key}_blocks", ("uint8",), (1, 32), packed=1, inner=16),
        Slot("scales", "{key}_scales", _POWERS_OF_TWO, (1, 32)),
    )
    return [Scheme("MXFP4", "e2m1", slots, transposed=True)]


def _modelopt(settings: Config) -> list[Scheme]:
    _ModelOpt.model_validate(settings)
    slots = (
        Slot("values", "{key}", ("uint8",), (1, 2), packed=1),
        Slot("scales", "{key}_scale", _E4M3, (1, 16)),
        Slot("factor", "{key}_scale_2", ("float32",)),
        _INPUT_SCALE,
    )
    return [Scheme("NVFP4", "e2m1", slots)]


def _compressed_tensors(settings: Config) -> list[Scheme]:
    stated = _CompressedTensors.model_validate(settings)
    groups = stated.config_groups.values()
    if not any(group.weights for group in groups):
        raise ValueError("config_groups: none of them quantises weights")
    return [_of_group(group.format or stated.format, group.weights) for group in groups if group.weights]


def _of_group(container: str, weights: _Weights) -> Scheme:
    block, blocks_text = _block_of(weights)
    scales = Slot("scales", "{key}_scale", _FLOATS, block)
    fp4_values = Slot("values", "{key}_packed", ("uint8",), (1, 2), packed=1)
    match container, weights.type, weights.num_bits, weights.symmetric:
        case "float-quantized" | "naive-quantized", "float", 8, True:
            return Scheme(
                f"compressed-tensors FP8 ({blocks_text})", "e4m3", (_FP8_VALUES, scales, _INPUT_SCALE)
            )
        case "int-quantized" | "naive-quantized", "int", 8, True:
            values = replace(_FP8_VALUES, dtypes=("int8",))
            return Scheme(f"compressed-tensors INT8 ({blocks_text})", "int8", (values, scales, _INPUT_SCALE))
        case "pack-quantized", "int", _, _ if block[0] == 1:
            return _packed_integers(weights, scales, blocks_text)
        case "nvfp4-pack-quantized", "float", 4, True if block == (1, 16):
            divisor = Slot("divisor", "{key}_global_scale", ("float32",))
            inputs = replace(_INPUT_SCALE, name="{stem}input_global_scale")
            slots = fp4_values, replace(scales, dtypes=_E4M3), divisor, inputs
            return Scheme("compressed-tensors NVFP4", "e2m1", slots)
        case "mxfp4-pack-quantized", "float", 4, True if block == (1, 32):
            return Scheme(
                "compressed-tensors MXFP4", "e2m1", (fp4_values, replace(scales, dtypes=("uint8",)))
            )
    kind = f"{'' if weights.symmetric else 'asymmetric '}{weights.num_bits}-bit {weights.type}"
    raise ValueError(f"format: {one_line(container, 60)} with {kind} weights ({blocks_text})")


def _block_of(weights: _Weights) -> tuple[tuple[int, int], str]:
    if weights.strategy == "tensor":
        return (WHOLE, WHOLE), "per tensor"
    if weights.strategy == "channel":
        return (1, WHOLE), _groups_text(WHOLE)
    if weights.strategy == "block" and (block := weights.block_structure):
        return block, f"{block[0]}x{block[1]}"
    if weights.strategy != "block" and (size := weights.group_size or 0) > 0:
        return (1, size), _groups_text(size)
    raise ValueError(f"strategy: {weights.strategy} lacks its size")


def _packed_integers(weights: _Weights, scales: Slot, blocks_text: str) -> Scheme:
    bits = weights.num_bits
    per_word, name = 32 // bits, f"compressed-tensors W{bits}A16 ({blocks_text})"
    coding: Coding = "uint4" if bits == 4 else "uint8"
    slots = (
        Slot("values", "{key}_packed", ("int32",), (1, per_word), packed=1),
        scales,
        Slot("shape", "{key}_shape", ("int64", "int32"), optional=True),
        _INPUT_SCALE,
    )
    if weights.symmetric:
        return Scheme(name, coding, slots, zero=1 << (bits - 1))
    zeros = Slot("zeros", "{key}_zero_point", ("int32",), (per_word, scales.grain[1]), packed=0)
    return Scheme(name, coding, (*slots, zeros))


_METHODS = {
    "fp8": _block_fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}


def written_settings(choice: str, left_alone: list[str]) -> dict[str, Any]:
    """The `quantization_config` for a choice of --quantize, with the modules that stay as they are."""
    if choice == "fp8-block":
        fields = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
        return {"quant_method": "fp8", **fields, "modules_to_not_convert": left_alone}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": left_alone,
    }


def written_scheme(choice: str, dtype: DType) -> Scheme:
    """For a model of this dtype. transformers rounds compressed-tensors' scales to it as it loads them."""
    (scheme,) = schemes_of(written_settings(choice, []), "--quantize")
    values, scales, *_ = scheme.slots
    is_narrow = choice == "fp8-channel" and dtype.size == 2
    return replace(scheme, slots=(values, replace(scales, dtypes=(dtype.name if is_narrow else "float32",))))

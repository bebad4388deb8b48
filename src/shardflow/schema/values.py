"""The kinds of value that options take: what each accepts, and how it is tidied.

--help imports this, so what is slow to import waits until a value is checked.
"""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
)

from shardflow.storage.urls import public_url
from shardflow.wording import either, suggestion

MIN_MEMORY = 4 << 10
MAX_TP = 4096
MAX_WORLD = 1 << 16
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def _path_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _any_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _size(value: object) -> int:
    try:
        if isinstance(value, bool) or not re.fullmatch(r"\d+(\.\d+)? ?([kmgt]i?)?b?", str(value), re.I):
            raise ValueError
        return int(TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)i$", "iB", str(value))))
    except ValueError:
        raise ValueError(f"expected a size such as 512MiB or 5GB, found {value!r}") from None


def _enough_memory(size: int) -> int:
    if size < MIN_MEMORY:
        raise ValueError(f"{size} bytes is too little; give a unit, as in 512MiB")
    return size


def _several(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _numbers(value: object) -> object:
    """A list, or text with commas, or a list of such texts."""
    entries = value if isinstance(value, list | tuple) else [value]
    return [
        number for entry in entries for number in (entry.split(",") if isinstance(entry, str) else [entry])
    ]


def pairs_of(value: object) -> object:
    """KEY=VALUE strings as a dict. The value may be a secret, so errors do not quote it."""
    value = _several(value)
    if not isinstance(value, list | tuple):
        return value
    if not all(isinstance(item, str) and "=" in item[1:] for item in value):
        raise ValueError("expected KEY=VALUE")
    return dict(item.split("=", 1) for item in value)


def _variants(value: object) -> object:
    pairs = pairs_of(value)
    return (
        {_any_case(key): _any_case(each) for key, each in pairs.items()} if isinstance(pairs, dict) else pairs
    )


def _layout(name: str) -> str:
    from shardflow.layouts import LAYOUTS
    from shardflow.layouts.declaration import SUFFIXES

    if name.lower() in LAYOUTS:
        return name.lower()
    if not (shown := public_url(name)).lower().endswith(SUFFIXES):
        choices = either([*LAYOUTS, "a .yaml or .json file"])
        raise ValueError(f"expected {choices}, found {shown!r}{suggestion(shown, LAYOUTS)}")
    return name


def _dtype(value: object) -> object:
    name = str(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", device := str(value).lower()):
        raise ValueError(f"expected auto, cpu, cuda or cuda:N, found {value!r}")
    return device


def _cluster(address: str) -> str:
    if address.lower() in ("local", "auto"):
        return address.lower()
    if not re.fullmatch(r"(ray://)?([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}", address) or (
        int(address.rpartition(":")[2]) > 65535
    ):
        raise ValueError("expected local, auto, HOST:PORT or ray://HOST:PORT")
    return address


def _name(name: str) -> str:
    from shardflow.layouts import RANK_PATTERNS
    from shardflow.layouts.names import PART
    from shardflow.storage.folder import is_plain_name

    if not is_plain_name(name) or name.startswith(".") or not name.isprintable() or len(name.encode()) > 200:
        raise ValueError(f"{name!r} cannot be the stem of a file name")
    if any(pattern.fullmatch(f"{name}.pt") for pattern in RANK_PATTERNS) or PART.fullmatch(f"{name}.bin"):
        raise ValueError(f"a file called {name!r} would be taken for a rank or a part of another")
    return name


def parse_rename(rule: str) -> tuple[re.Pattern[str], str]:
    """The last `=` divides, because a look-ahead has one of its own."""
    pattern, divider, new = rule.rpartition("=")
    try:
        if not divider or not pattern or not new.isprintable():
            raise ValueError(f"expected REGEX=NEW, found {rule!r}")
        compiled = re.compile(pattern)
        compiled.sub(new, "")
    except (re.error, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{rule!r} is not a valid REGEX=NEW: {error}") from None
    return compiled, new


def parse_split(rule: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+):(-?[0-9]{1,2})", rule)):
        raise ValueError(f"expected GLOB:DIM, found {rule!r}")
    return match[1], int(match[2])


Samples = Annotated[int, Field(ge=1, lt=1 << 31), BeforeValidator(_not_a_switch)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[Text, BeforeValidator(_path_text)]
Urls = Annotated[tuple[Url, ...], BeforeValidator(_several)]
Ranks = Annotated[int, Field(ge=1, le=MAX_TP), BeforeValidator(_not_a_switch)]
Shards = Annotated[int, Field(ge=-1, le=MAX_WORLD), BeforeValidator(_not_a_switch)]
World = Annotated[int, Field(ge=1, le=MAX_WORLD), BeforeValidator(_not_a_switch)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_size)]
Memory = Annotated[Size, AfterValidator(_enough_memory)]
LayoutValue = Annotated[str, BeforeValidator(_path_text), AfterValidator(_layout)]
Name = Annotated[str, AfterValidator(_name)]
DTypeValue = Annotated[Literal["bfloat16", "float16", "float32", "float64"], BeforeValidator(_dtype)]
Device = Annotated[str, BeforeValidator(_device)]
Cluster = Annotated[str, AfterValidator(_cluster)]
Globs = Annotated[tuple[Text, ...], BeforeValidator(_several)]
StorageOptions = Annotated[dict[str, Any], BeforeValidator(pairs_of)]
Variants = Annotated[dict[str, str], BeforeValidator(_variants)]
_Rename = Annotated[str, AfterValidator(lambda rule: parse_rename(rule) and rule)]
Renames = Annotated[tuple[_Rename, ...], BeforeValidator(_several)]
_Split = Annotated[str, AfterValidator(lambda rule: parse_split(rule) and rule)]
Splits = Annotated[tuple[_Split, ...], BeforeValidator(_several)]

FormatName = Literal["torch", "safetensors", "dcp", "deepspeed"]
Replicas = Literal["exact", "first", "mean"]
FormatValue = Annotated[FormatName, BeforeValidator(_any_case)]
ReplicasValue = Annotated[Replicas, BeforeValidator(_any_case)]
VerifyMode = Literal["auto", "readback"]
QuantizeName = Literal["fp8-block", "fp8-channel"]
QuantizeValue = Annotated[QuantizeName, BeforeValidator(_any_case)]
_Weight = Annotated[float, Field(ge=0, le=1_000_000_000_000), BeforeValidator(_not_a_switch)]
Weights = Annotated[tuple[_Weight, ...], BeforeValidator(_numbers)]
VerifyValue = Annotated[VerifyMode, BeforeValidator(_any_case)]

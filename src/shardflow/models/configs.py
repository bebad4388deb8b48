"""Geometry from a description: a preset, transformers' config.json, or a Cosmos params.json."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from shardflow.errors import RequestError
from shardflow.index.boxes import Shape
from shardflow.models.model import MAX_LAYERS, Model
from shardflow.wording import suggestion

_COSMOS_4B = Model("cosmos", 16, 4096, 32, 8, 128, 14336, 64000, 64000, qk_norm=True, rope="v2")
_COSMOS_12B = replace(_COSMOS_4B, layers=40, dim=5120)


def video2world(model: Model) -> Model:
    """The same size with cross-attention and a begin-of-video token. Only the embedding grows."""
    return replace(model, context_dim=1024, embedding_rows=64064)


PRESETS = {
    "cosmos-4b": _COSMOS_4B,
    "cosmos-5b": video2world(_COSMOS_4B),
    "cosmos-12b": _COSMOS_12B,
    "cosmos-13b": video2world(_COSMOS_12B),
}
HF_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe")
"""The families whose table is laid over every checkpoint, whatever is asked of it."""
PARAMS = "params.json"
NORM_EPSILON = 1e-6
"""transformers' default."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts_per_tok": 8, "norm_topk_prob": False},
    "deepseek_v3": {"num_experts_per_tok": 8, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    | {"n_group": 8, "topk_group": 4},
}
"""Where a family's differ from Llama's, among the settings that no shape shows and that a trainer needs."""

Config = Mapping[str, Any]
Size = Annotated[int, Field(strict=True, gt=0, lt=1 << 40)]
Positive = Annotated[float, Field(strict=True, gt=0, lt=1e18)]
Layers = Annotated[int, Field(strict=True, gt=0, le=MAX_LAYERS)]
Flag = Annotated[bool | None, Field(strict=True)]
_Schema = TypeVar("_Schema", bound=BaseModel)


class _CosmosParams(BaseModel):
    n_layers: Layers
    dim: Size
    n_heads: Size
    ffn_hidden_size: Size
    vocab_size: Size
    n_kv_heads: Size | None = None
    head_dim: Size | None = None
    embedding_rows: Size | None = None
    context_dim: Size | None = None
    use_qk_normalization: Flag = None
    pytorch_rope_version: Literal["v1", "v2"] | None = None


def parse_json(data: bytes, url: str) -> dict[str, Any]:
    """Takes UTF-8 or UTF-16, with or without a byte-order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields and fields[key] != value:
                raise ValueError(f"{key} is given twice")
            fields[key] = value
        return fields

    try:
        document = json.loads(data, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{url} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError(f"{url} does not hold a JSON object")
    return document


def validated(schema: type[_Schema], config: Config, url: str) -> _Schema:
    try:
        return schema.model_validate(config)
    except ValidationError as error:
        others = [key for key in config if key not in schema.model_fields]
        problems = []
        for fault in error.errors():
            field = str(fault["loc"][0])
            if fault["type"] == "missing":
                problems.append(f"{field}: missing{suggestion(field, others, asking='is it')}")
            else:
                problems.append(f"{field}: {fault['msg']}, found {fault['input']!r}")
        raise RequestError(f"{url} does not describe a model", problems) from None


def task_head(config: Config, model: Model) -> dict[str, Shape]:
    """The tensors that transformers' classes for other tasks put in place of the language model's head."""
    names = config.get("id2label")
    labels = len(names) if isinstance(names, dict) else config.get("num_labels", 2)
    scores: dict[str, Shape] = {"score.weight": (labels, model.dim)}
    bias = {"score.bias": (labels,)}
    heads: dict[str, dict[str, Shape]] = {
        "ForSequenceClassification": scores,
        "ForTokenClassification": scores | (bias if config.get("token_classification_bias", True) else {}),
        "ForQuestionAnswering": {"qa_outputs.weight": (2, model.dim), "qa_outputs.bias": (2,)},
    }
    stem = class_stem(model.family)
    return next((head for task, head in heads.items() if config.get("architectures") == [stem + task]), {})


def class_stem(family: str) -> str:
    """What the names of transformers' classes begin with, for a family with a built-in table."""
    return family.title().replace("_", "")


def has_own_code(config: Config) -> bool:
    """For the model itself. transformers loads such a model's keys as they are, without its conversions."""
    classes = config.get("auto_map")
    return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)


def has_other_head(config: Config) -> bool:
    """Its class is no language model: it has another task's head, or none."""
    return not all(name.endswith("ForCausalLM") for name in config.get("architectures") or ())


def with_defaults(config: Config) -> dict[str, Any]:
    return {"rms_norm_eps": NORM_EPSILON, **_DEFAULTS.get(config.get("model_type", ""), {}), **config}


def yarn_settings(scaling: Config) -> dict[str, Any]:
    """As they take effect: transformers heeds `mscale` only together with `mscale_all_dim`."""
    all_dim = scaling.get("mscale_all_dim") or 0.0
    return {
        "original_max_position_embeddings": scaling.get("original_max_position_embeddings"),
        "beta_fast": scaling.get("beta_fast") or 32,
        "beta_slow": scaling.get("beta_slow") or 1,
        "mscale": (scaling.get("mscale") or 0.0) if all_dim else 1.0,
        "mscale_all_dim": all_dim,
        "attention_factor": scaling.get("attention_factor") or False,
    }


def rotary(config: Config) -> tuple[Any, dict[str, Any]]:
    """The base, and any scaling with its `rope_type`, from the fields of transformers 4 or 5.

    Where a config has both, transformers 5 reads only the older field."""
    stated = config.get("rope_scaling") or config.get("rope_parameters")
    scaling = dict(stated) if isinstance(stated, dict) else {}
    theta = scaling.pop("rope_theta", None) or with_defaults(config).get("rope_theta") or 10000.0
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    return theta, {} if kind == "default" else scaling | {"rope_type": kind}


def as_json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def is_cosmos(params: Config) -> bool:
    """Meta's params.json has many of the same fields, but derives the width of the MLP."""
    fields = params["model"] if isinstance(params.get("model"), dict) else params
    return "ffn_hidden_size" in fields or not {"multiple_of", "hidden_dim"} & set(fields)


def cosmos_model(params: Config, url: str) -> Model:
    if isinstance(params.get("model"), dict):
        params = params["model"]
    fields = validated(_CosmosParams, params, url)
    # A misspelt optional field would silently mean its default, and the rotary version shows in no shape.
    absent = [field for field in _CosmosParams.model_fields if field not in params]
    misspelt = [
        f"{key}: unknown field{hint}"
        for key in params
        if key not in _CosmosParams.model_fields and (hint := suggestion(key.lower(), absent, 0.75))
    ]
    if misspelt:
        raise RequestError(f"{url} does not describe a model", misspelt)
    return Model(
        "cosmos",
        layers=fields.n_layers,
        dim=fields.dim,
        heads=fields.n_heads,
        kv_heads=fields.n_kv_heads or fields.n_heads,
        head_dim=fields.head_dim or fields.dim // fields.n_heads,
        ffn=fields.ffn_hidden_size,
        vocab=fields.vocab_size,
        embedding_rows=fields.embedding_rows or fields.vocab_size,
        context_dim=fields.context_dim,
        qk_norm=bool(fields.use_qk_normalization),
        rope=fields.pytorch_rope_version,
    )


def with_dtype(config: Config, dtype: str) -> dict[str, Any]:
    """transformers believes the config over the weights, so a cast must reach it."""
    updated = {
        key: with_dtype(value, dtype) if isinstance(value, dict) and "model_type" in value else value
        for key, value in config.items()
    }
    stated = [key for key in ("dtype", "torch_dtype") if key in config]
    return updated | dict.fromkeys(stated or ["dtype"], dtype)

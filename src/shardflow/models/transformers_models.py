"""What transformers makes of a config, on the meta device. Only the modules `transformers_*` use its
internals.

Importing this takes seconds, so only a family without a table does. A config is data here: nothing that it
names is downloaded or run.
"""

import contextlib
import functools
import importlib
import json
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from shardflow.models.configs import Config
from shardflow.models.family import Family
from shardflow.models.model import MAX_LAYERS
from shardflow.models.skeleton import Kind, Sample, Skeleton, UnknownModelError
from shardflow.models.transformers_family import derive_family
from shardflow.models.transformers_loader import Loader
from shardflow.wording import one_line

_CHOOSES_CODE = re.compile(r"(attn|experts)_implementation|^(auto_map|trust_remote_code|fusion_config)$")
_NO_SHAPES = ("quantization_config", "use_pretrained_backbone", "gradient_checkpointing")
_COUNTS_MODULES = re.compile(r"(^|_)(layers?|depth|experts|blocks)$")
_KERNEL_LOADERS = ("transformers.integrations.hub_kernels.get_kernel_hub", "kernels.get_kernel")
_LABELS = ("id2label", "label2id")
_OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
_HEAD, _TIES = "lm_head.weight", ("tie_word_embeddings", "scale_decoder_outputs")
_building = threading.RLock()


def _library() -> str:
    return f"transformers {importlib.import_module('transformers').__version__}"


def skeletons(config: Config) -> Iterator[Skeleton]:
    """One for each class that the config may stand for, built when it is asked for."""
    text = json.dumps(config)
    with _asking():
        classes = _classes(_settings(text))
    failure, built = UnknownModelError(f"{_library()} has no model for {config['model_type']}"), 0
    for model_class in classes:
        try:
            skeleton = _skeleton_of(text, model_class)
        except UnknownModelError as error:
            failure = error
            continue
        if skeleton.shapes:
            built += 1
            yield skeleton
    if not built:
        raise failure


def completed_config(config: Config) -> Config:
    """With every default, and in the fields of the installed version."""
    with _asking():
        completed: Config = _settings(json.dumps(config)).to_dict()
    return completed


@functools.lru_cache(16)
def _skeleton_of(config: str, model_class: Any) -> Skeleton:
    """A sweep meets one config in every checkpoint."""
    with _asking():
        model = _build(model_class, _settings(config))
        if model.config.is_encoder_decoder and any(json.loads(config).get(name) is False for name in _TIES):
            _untie_head(model)
        return _skeleton(model)


def _untie_head(model: Any) -> None:
    """T5 and its kin tie the head whatever their config says. Their loader keeps one that is saved apart."""
    if model.all_tied_weights_keys.pop(_HEAD, None):
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), _HEAD}
        model._tied_weights_keys = {key: to for key, to in model._tied_weights_keys.items() if key != _HEAD}


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    """Without its logs, and without touching the caller's random numbers. Its errors can be of any type."""
    try:
        logging = importlib.import_module("transformers.utils.logging")
        with (
            _building,
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            _no_kernels(),
        ):
            verbosity = logging.get_verbosity()
            logging.set_verbosity(logging.CRITICAL)
            try:
                yield
            finally:
                logging.set_verbosity(verbosity)
    except UnknownModelError:
        raise
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {str(error).strip()}", 160)
        raise UnknownModelError(f"transformers cannot build its model ({cause})") from None


@contextlib.contextmanager
def _no_kernels() -> Iterator[None]:
    """Some models fetch GPU kernels from the Hub and run them, as they are built or even imported."""
    with contextlib.ExitStack() as patches:
        for name in _KERNEL_LOADERS:
            with contextlib.suppress(ImportError, AttributeError):  # the package `kernels` is optional
                patches.enter_context(patch(name, side_effect=ImportError("shardflow runs no remote code")))
        yield


def _settings(text: str) -> Any:
    def with_infinities(fields: dict[str, Any]) -> Any:
        return float(fields["__float__"]) if "__float__" in fields else fields

    config = json.loads(text, object_hook=with_infinities)
    auto = importlib.import_module("transformers.models.auto.configuration_auto")
    if (kind := config["model_type"]) not in auto.CONFIG_MAPPING_NAMES:
        raise UnknownModelError(f"{_library()} does not know the type {kind}")
    return auto.CONFIG_MAPPING[kind].from_dict(_harmless(config), attn_implementation="eager")


def _harmless(config: Config) -> dict[str, Any]:
    """A copy without the fields that would fetch code or weights, at any depth."""
    is_only_named = isinstance(config.get("backbone"), str) and not config.get("backbone_config")
    if is_only_named and config.get("model_type") != "timm_backbone":
        raise UnknownModelError("its backbone is only named, and described elsewhere")
    fields: dict[str, Any] = {}
    for name, value in config.items():
        if _COUNTS_MODULES.search(name) and isinstance(value, int) and value > MAX_LAYERS:
            raise UnknownModelError(f"its {name} is {value:,}, too many to build")
        if isinstance(value, str) and value.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
            raise UnknownModelError(f"its {name} is described in another repository")
        if not _CHOOSES_CODE.search(name) and name not in _NO_SHAPES:
            is_config = isinstance(value, dict) and name not in _LABELS
            fields[name] = _harmless(value) if is_config else value
    return fields


def _classes(settings: Any) -> list[Any]:
    """Those of `architectures`. Where that names none of the type's own, all that take such a config."""
    root, home = importlib.import_module("transformers"), type(settings).__module__
    named = _models(root, (name for name in settings.architectures or () if name in root.__all__))
    if own := [each for each in named if each.config_class.__module__ == home]:
        return own
    automatic = _automatic_classes()
    usual = _models(root, automatic.get(settings.model_type, ()))
    usual.sort(key=lambda each: each not in named)  # some types borrow the classes of another
    package = importlib.import_module(home.rpartition(".")[0])
    others = _models(package, (name for name in package.__all__ if re.search(r"Model|For[A-Z]", name)))
    others = [
        each for each in others if each.config_class is type(settings) and "PreTrained" not in each.__name__
    ]
    # A part of a larger model, such as SAM 3's tracker, serves several types, and is saved as any of them.
    parts = [
        each
        for each in named
        if settings.model_type.startswith(f"{each.config_class.model_type}_")
        and sum(each.__name__ in names for names in automatic.values()) > 1
    ]
    return list(dict.fromkeys([*parts, *usual, *others]))


def _models(module: Any, names: Iterable[str]) -> list[Any]:
    base = importlib.import_module("transformers").PreTrainedModel
    found = (getattr(module, name, None) for name in names if not name.islower())
    models: list[Any] = [each for each in found if isinstance(each, type) and issubclass(each, base)]
    return [each for each in models if each.config_class]


@functools.cache
def _automatic_classes() -> dict[str, list[str]]:
    """By type, the names of the classes that the Auto classes lead to."""
    found: dict[str, list[str]] = {}
    for name, mapping in vars(importlib.import_module("transformers.models.auto.modeling_auto")).items():
        if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name):
            for kind, names in mapping.items():
                found.setdefault(kind, []).extend([names] if isinstance(names, str) else names)
    return found


def _build(model_class: Any, settings: Any) -> Any:
    initialization = importlib.import_module("transformers.initialization")
    if not isinstance(settings, model_class.config_class):  # a text model under its multimodal config
        inner = (getattr(settings, name, None) for name in settings.sub_configs)
        settings = next((each for each in inner if isinstance(each, model_class.config_class)), settings)
    safe_creation = getattr(initialization, "meta_device_safe_creation_ops", contextlib.nullcontext)
    with torch.device("meta"), safe_creation():
        return model_class(settings)


def _skeleton(model: Any) -> Skeleton:
    loader = Loader(model)
    ties: dict[object, set[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        ties.setdefault(id(tensor), set()).add(key)
    for key, original in model.all_tied_weights_keys.items():
        ties.setdefault(original, {original}).add(key)
    may_lack = _any_of(model._keys_to_ignore_on_load_missing or ())
    never_saved = set(model._keys_to_ignore_on_save or ())
    ignored = _any_of([*(model._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS])
    precise = {
        name: _any_of(glob.replace("*", ".*") for glob in model._get_dtype_plan(getattr(torch, name)))
        for name in ("bfloat16", "float16")
    }
    skeleton = Skeleton(
        f"{type(model).__name__} of {_library()}",
        loader.shapes,
        [tie for tie in ties.values() if len(tie) > 1],
        may_lack=lambda key: key in never_saved or bool(may_lack.search(key)),
        passes_over=lambda key: bool(ignored.search(key) or ignored.search(loader.route(key)[0])),
        own_name=lambda key: loader.route(key)[0],
        load=_asking()(loader.load),
        needs_float32=lambda key, dtype: dtype in precise and bool(precise[dtype].search(key)),
        kinds=dict(_kinds(model)),
        decoder=_decoder_prefix(model),
        parameters=dict(_parameters(model)),
    )

    def family(sample: Sample) -> Family:
        with _asking():
            return derive_family(loader, skeleton, sample, _library())

    return replace(skeleton, family=family)


def _kinds(model: Any) -> Iterator[tuple[str, Kind]]:
    conv1d = importlib.import_module("transformers.pytorch_utils").Conv1D
    by_class: dict[type, Kind] = {
        torch.nn.Linear: "linear",
        conv1d: "conv1d",
        torch.nn.Embedding: "embedding",
    }
    for name, module in model.named_modules(remove_duplicate=False):
        for own, parameter in module.named_parameters(name, recurse=False):
            if parameter.ndim == 3 and name.endswith("experts"):
                yield own, "transposed experts" if getattr(module, "is_transposed", False) else "experts"
            elif isinstance(module, torch.nn.Linear) and type(module) is not torch.nn.Linear:
                yield own, "custom linear"
            elif parameter.ndim == 2:
                yield from ((own, kind) for each, kind in by_class.items() if isinstance(module, each))


def _parameters(model: Any) -> Iterator[tuple[str, bool]]:
    norms = (module for module in model.modules() if isinstance(module, torch.nn.LayerNorm))
    of_norms = {id(parameter) for norm in norms for parameter in norm.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            yield name, id(parameter) not in of_norms and not _NO_DECAY.search(name.lower())


def _decoder_prefix(model: Any) -> str:
    try:
        decoder = model.get_decoder()
    except (AttributeError, NotImplementedError, RecursionError):
        return ""
    return next((f"{name}." for name, module in model.named_modules() if name and module is decoder), "")


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")

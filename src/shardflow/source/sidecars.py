"""The small files that a model is useless without, and what --model points at."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass, field, replace

from shardflow.errors import RequestError
from shardflow.formats import read_index
from shardflow.layouts import LAYOUTS
from shardflow.layouts.settings import Settings, SettingsFile
from shardflow.models.built_in import hf_model
from shardflow.models.configs import PARAMS, PRESETS, Config, as_json, cosmos_model, is_cosmos, parse_json
from shardflow.models.family import Family
from shardflow.models.model import Model
from shardflow.schema.recipe import Recipe
from shardflow.storage.folder import File, Folder
from shardflow.storage.locate import Options, locate, locate_folder, options_for
from shardflow.storage.urls import public_url
from shardflow.wording import either, some, suggestion

CONFIG = "config.json"
MODULES = "modules.json"
MODELOPT_FILE = "hf_quant_config.json"
QUANTISER_FILES = (MODELOPT_FILE, "quantize_config.json", "quant_config.json")
USUAL_SIDECARS = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json",
    "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "chat_template.json", "preprocessor_config.json", "processor_config.json", MODULES,
)  # fmt: skip
"""What to ask for where a folder cannot be listed."""
_TRAINERS_FOLDER = "huggingface"
"""Where verl puts the config and the tokenizer."""
_FURTHER_PARTS = (MODULES, "additional_chat_templates")
_MAX_SIZE = 256 << 20
_SIDECAR = re.compile(
    r"generation_config\.json|quantize_config\.json|(\w+_)?(pre)?processor_config\.json"
    r"|tokenizer(_config)?\.json|tokenizer\.model(\.v\d+)?|tekken\.json|special_tokens_map\.json|added_tokens\.json"
    r"|vocab\.(json|txt)|merges\.txt|normalizer\.json|[\w.-]*(spiece|sentencepiece|spm|tiktoken)[\w.-]*\.model"
    r"|[\w.-]+\.(tiktoken|spm)|chat_template\.(json|jinja)"
)
_VOCABULARY = re.compile(
    r"tokenizer\.(json|model.*)|tekken\.json|vocab\..*|merges\.txt|.*\.(model|tiktoken|spm)"
)
_ADDED_TOKENS = ("added_tokens.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")


@dataclass(frozen=True)
class Sidecar:
    data: bytes
    address: str


@dataclass(frozen=True)
class Description:
    """What is known of the model apart from its tensors."""

    origin: str = ""
    model: Model | None = None
    config: Config | None = None
    """transformers' config, also for families with no `model`."""
    sidecars: dict[str, Sidecar] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    settings_files: dict[str, SettingsFile] = field(default_factory=dict)
    """The files in which a layout keeps its own settings."""
    translated: Settings | None = None
    """Set where the config was made from those."""
    is_preset: bool = False
    stated_digest: str = ""
    """Of what --model supplied, if it was given."""
    is_embedder: bool = False
    """It is sentence-transformers', which loads the base model whatever head the config names."""
    earlier_sidecars: dict[str, Sidecar] | None = None
    """Those that an older release would have, where they are not the same."""
    family: Family | None = None
    """The table of the release that it is being verified against."""
    quantiser_file: SettingsFile | None = None
    """Where a quantiser has put its settings, if not in the config."""


def is_sidecar(name: str) -> bool:
    return name == CONFIG or _SIDECAR.fullmatch(name) is not None


def sidecar_folder(folder: Folder, files: list[str], of_a_trainer: bool) -> tuple[Folder, list[str]]:
    """Where the config and the tokenizer lie, and the files there."""
    if of_a_trainer and CONFIG not in files:
        inner = folder.child(_TRAINERS_FOLDER)
        with contextlib.suppress(NotADirectoryError, PermissionError):
            if CONFIG in (listed := list_or_ask(inner, CONFIG)):
                return inner, listed
    return folder, files


def describe(
    folder: Folder, files: list[str], settings_files: dict[str, SettingsFile], recipe: Recipe, is_lone: bool
) -> Description:
    """By --model, or else by what lies beside the weights, unless their stated layout has no use for it.

    `is_lone` is for a file that was named by itself: its neighbours may belong to anything."""
    unpublished: list[str] = []
    if recipe.model:
        options = options_for(recipe.model, recipe.source, recipe.source_option)
        url, stated, unpublished = _read_stated(recipe.model, options)
        description = _describe_stated(url, stated, folder, files)
        if description.config is not None and (CONFIG in files or not is_lone):
            description = _with_own_first(description, _beside(folder, files))
        warnings = (
            [f"--model's {some(unpublished)} is not published; --companion would"] if unpublished else []
        )
        description = replace(
            description, stated_digest=_digest(url, stated), warnings=(*description.warnings, *warnings)
        )
    elif recipe.source_layout in LAYOUTS and not LAYOUTS[recipe.source_layout].sidecars:
        return Description()
    else:
        description = _describe_beside(folder, files)
    if settings_files and not description.sidecars:
        description = replace(description, sidecars=_beside(folder, [f for f in files if f != CONFIG]))
    settings_files = settings_files | description.settings_files
    own_files = (read_settings_file(folder.open(name)) for name in QUANTISER_FILES if name in files)
    return replace(
        description,
        settings_files=settings_files,
        is_embedder=MODULES in (*files, *unpublished),
        quantiser_file=next(own_files, None),
    )


def describe_alone(recipe: Recipe) -> Description:
    """Of weights that lie in no folder."""
    return describe(locate_folder(os.curdir, None), [], {}, recipe, is_lone=True)


def with_config(description: Description, config: Config) -> Description:
    """As if its config.json had said this."""
    sidecars, model = dict(description.sidecars), description.model
    if CONFIG in sidecars:
        sidecars[CONFIG] = replace(sidecars[CONFIG], data=as_json(config))
    if description.config and model == hf_model(description.config, description.origin):
        model = hf_model(config, description.origin)
    return replace(description, config=config, sidecars=sidecars, model=model)


def tokenizer_files(folder: Folder, files: list[str]) -> dict[str, Sidecar]:
    names = (name for name in sorted(files) if is_sidecar(name) and name not in (CONFIG, *QUANTISER_FILES))
    return {name: _read(folder, name) for name in names}


def own_first(own: dict[str, Sidecar], stated: dict[str, Sidecar]) -> dict[str, Sidecar]:
    """A run's own tokenizer and template are the ones that it was trained with. The others fill the gaps, but
    not with half a vocabulary, nor with a template that would hide the run's."""
    has_vocabulary = any(map(_VOCABULARY.fullmatch, own))
    inline = own.get("tokenizer_config.json")
    has_template = any(name in own for name in _TEMPLATES) or (inline and b'"chat_template"' in inline.data)

    def fills_a_gap(name: str) -> bool:
        if _VOCABULARY.fullmatch(name) or name in _ADDED_TOKENS:
            return not has_vocabulary
        return not (has_template and name in _TEMPLATES)

    return {name: file for name, file in stated.items() if fills_a_gap(name)} | own


def _with_own_first(description: Description, beside: dict[str, Sidecar]) -> Description:
    """Only --model's config and code win."""
    stated = description.sidecars
    own = {name: file for name, file in beside.items() if name != CONFIG and not name.endswith(".py")}
    sidecars = own_first(own, stated)
    if {name: file.data for name, file in sidecars.items()} == {
        name: file.data for name, file in stated.items()
    }:
        return description
    passed_over = [
        name for name, file in stated.items() if name not in sidecars or sidecars[name].data != file.data
    ]
    warning = f"the source's own files are published in place of --model's {some(passed_over)}"
    return replace(
        description, sidecars=sidecars, earlier_sidecars=stated, warnings=(warning,) if passed_over else ()
    )


def list_or_ask(folder: Folder, config: str) -> list[str]:
    def exists(name: str) -> bool:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return folder.open(name) is not None
        return False

    try:
        return list(folder.files())
    except PermissionError:
        return [config, *filter(exists, USUAL_SIDECARS)] if exists(config) else []


def _read(folder: Folder, name: str) -> Sidecar:
    file = folder.open(name)
    if file.size > _MAX_SIZE:
        raise RequestError(f"{file.url} has {file.size:,} bytes, too many for a config or tokenizer file")
    sidecar = Sidecar(file.read(), file.address)
    file.check_unchanged()
    return sidecar


def read_settings_file(file: File) -> SettingsFile:
    if file.name.endswith(".json"):
        return SettingsFile(file.url, file.read(0, _MAX_SIZE))
    try:
        return SettingsFile(file.url, index=read_index(file)[1])
    except RequestError as error:
        return SettingsFile(file.url, fault=error.headline)


def _beside(folder: Folder, files: list[str]) -> dict[str, Sidecar]:
    """Python files count only where a config points at code. They are copied, never imported."""
    sidecars = {name: _read(folder, name) for name in sorted(files) if is_sidecar(name)}
    if any(name.endswith("config.json") and b'"auto_map"' in file.data for name, file in sidecars.items()):
        sidecars |= {name: _read(folder, name) for name in sorted(files) if re.fullmatch(r"\w+\.py", name)}
    return sidecars


def _transformers(config: Config, url: str, sidecars: dict[str, Sidecar]) -> Description:
    return Description(url, hf_model(config, url), config, sidecars)


def _describe_beside(folder: Folder, files: list[str]) -> Description:
    """A config.json that is not transformers' says nothing to us."""
    if CONFIG in files:
        url = folder.url_of(CONFIG)
        config = parse_json(_read(folder, CONFIG).data, url)
        if isinstance(config.get("model_type"), str):
            return _transformers(config, url, _beside(folder, files))
    return Description()


def stated_digest(recipe: Recipe) -> str:
    """As in a Description, without a source."""
    if not recipe.model:
        return ""
    url, stated, _ = _read_stated(
        recipe.model, options_for(recipe.model, recipe.source, recipe.source_option)
    )
    return _digest(url, stated)


def _digest(origin: str, sidecars: dict[str, Sidecar]) -> str:
    """By content, so that it holds no secret and stays the same when the files move."""
    content = {name: hashlib.sha256(file.data).hexdigest() for name, file in sorted(sidecars.items())}
    return "sha256:" + hashlib.sha256(json.dumps(content or origin).encode()).hexdigest()


def _read_stated(model: str, options: Options) -> tuple[str, dict[str, Sidecar], list[str]]:
    """The URL of --model's config, its sidecars, and its other parts that a loader would read.

    A preset has only its name."""
    if model.lower() in PRESETS:
        return model.lower(), {}, []
    folder, name = locate(model, options)
    unpublished: list[str] = []
    try:
        if name is not None:
            sidecars = {CONFIG: _read(folder, name)}
        elif CONFIG in (files := list(folder.files())):
            name, sidecars = CONFIG, _beside(folder, files)
            unpublished = [each for each in (*files, *folder.children()) if each in _FURTHER_PARTS]
        else:
            name, sidecars = PARAMS, _beside(folder, files) | {CONFIG: _read(folder, PARAMS)}
    except FileNotFoundError:
        raise RequestError(
            f"--model {public_url(model)} is not a preset, a config file or a folder that holds one"
            + suggestion(model, PRESETS),
            advice=f"The presets are {either(PRESETS)}.",
        ) from None
    finally:
        folder.close()
    return folder.url_of(name), sidecars, unpublished


def _describe_stated(
    url: str, stated: dict[str, Sidecar], source: Folder, source_files: list[str]
) -> Description:
    """--model. A folder's sidecars win over the source's own; a lone config replaces only the config."""
    if not stated:
        return Description(url, PRESETS[url], is_preset=True)
    sidecars = dict(stated)
    config = parse_json(sidecars[CONFIG].data, url)
    if not isinstance(config.get("model_type"), str):
        if "hidden_size" in config:
            raise RequestError(f"{url} looks like transformers' config, but has no model_type")
        if is_cosmos(config):
            return Description(url, cosmos_model(config, url))
        return Description(
            url, settings_files={PARAMS: SettingsFile(url, sidecars.pop(CONFIG).data)}, sidecars=sidecars
        )
    # Half of one tokenizer and half of another would be worse than either.
    has_tokenizer = any(file.startswith(("tokenizer", "vocab")) for file in sidecars)
    return _transformers(config, url, sidecars if has_tokenizer else _beside(source, source_files) | sidecars)

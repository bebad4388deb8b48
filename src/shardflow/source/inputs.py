"""Fetching the source together with what else goes into the values: checkpoints to average, and adapters."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.layouts.plain import PLAIN
from shardflow.models.configs import parse_json
from shardflow.models.lora import lora_settings
from shardflow.schema.recipe import Recipe
from shardflow.source.fetch import locate_source, read_source
from shardflow.source.fetched import Adapter, Source
from shardflow.source.libraries import ADAPTER_CONFIG
from shardflow.source.sidecars import list_or_ask, tokenizer_files
from shardflow.storage.folder import Folder
from shardflow.storage.locate import locate, options_for

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LARGEST_CONFIG = 1 << 20


_OnExit = Callable[[Callable[[], None]], object]
"""Is given what closes a folder's files."""


def read_inputs(recipe: Recipe, on_exit: _OnExit) -> tuple[tuple[Source, ...], tuple[Adapter, ...]]:
    averaged, adapters = [], []
    for url in recipe.average_with:
        request = _request_for(url, recipe)
        folder, name = locate_source(request)
        on_exit(folder.close)
        location = folder.url_of(name) if name else folder.url
        averaged.append(replace(read_source(folder, name, request), location=location))
    for url in recipe.adapter:
        folder, name = locate(url, options_for(url, recipe.source, recipe.source_option))
        on_exit(folder.close)
        adapters.append(_read_adapter(folder, name))
    return tuple(averaged), tuple(adapters)


def with_inputs(source: Source, recipe: Recipe, on_exit: _OnExit) -> Source:
    averaged, adapters = read_inputs(recipe, on_exit)
    source = replace(source, averaged=averaged, adapters=adapters)
    addresses = {address for each in source.inputs for address in each.addresses}
    addresses |= {each.config.address for each in adapters}
    addresses |= {file.address for each in adapters for file in each.sidecars.values()}
    warnings = [f"{each.url}: {warning}" for each in averaged for warning in each.warnings]
    return replace(source, addresses={*source.addresses, *addresses}, warnings=(*source.warnings, *warnings))


def _request_for(url: str, recipe: Recipe) -> Recipe:
    """For a checkpoint to average. The key rules and --model hold for it too, but its form is detected."""
    options = options_for(url, recipe.source, recipe.source_option)
    own = {"source": url, "source_option": options, "source_layout": None, "source_tp": None}
    return recipe.model_copy(update=own)


def _read_adapter(folder: Folder, name: str | None) -> Adapter:
    """A name is that of its weights, or of its config."""
    names_config = name is not None and name.endswith(".json")
    try:
        config = folder.open(name if name and names_config else ADAPTER_CONFIG)
    except (FileNotFoundError, NotADirectoryError):
        shown = folder.url_of(name) if name else folder.url
        raise RequestError(f"--adapter {shown} is not a peft folder with an {ADAPTER_CONFIG}") from None
    if config.size > _LARGEST_CONFIG:
        raise RequestError(f"{config.url} has {config.size:,} bytes, too many for an adapter's config")
    settings = lora_settings(parse_json(config.read(), config.url), config.url)
    weights = _weights(folder, _ADAPTER_WEIGHTS) if name is None or names_config else _plain(folder, name)
    sidecars = tokenizer_files(folder, list_or_ask(folder, config.name))
    url = folder.url if name is None else folder.url_of(name)
    return Adapter(url, config, settings, weights, names_config, sidecars)


def _weights(folder: Folder, names: tuple[str, ...]) -> Source | None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            return _plain(folder, folder.open(name).name)
    return None


def _plain(folder: Folder, name: str) -> Source:
    return read_source(folder, name, Recipe(source=name, source_layout=PLAIN.name))

"""What each of an adapter's tensors is for, by peft's names. They lie in a file, or inside the source."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from shardflow.errors import RequestError
from shardflow.index.tensors import OnDisk
from shardflow.mapping.remap import Remapped, remap_keys
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Adapter, Source
from shardflow.source.libraries import ADAPTER_CONFIG
from shardflow.wording import Problem, either

_PREFIX = "base_model.model."
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "bias",
    "lora_embedding_A": "embedding A",
    "lora_embedding_B": "embedding B",
    "lora_magnitude_vector": "magnitudes",
    "lora_magnitude_vector.weight": "magnitudes",
}
_LORA = re.compile(
    r"(?P<module>.+?)\.(?P<layer>lora_\w+)(\.(?!weight$|bias$)(?P<name>[^.]+))?(?P<end>\.weight|\.bias)?"
)
_NAMED_COPY = re.compile(r"(?P<module>.+?)\.modules_to_save\.(?P<name>[^.]+)\.(?P<end>.+)")
"""A model's state dict has the adapter's name in these two. An adapter's file has not."""
_WRAPPERS = ("base_layer", "original_module", "modules_to_save")


@dataclass(frozen=True)
class Held:
    origin: str
    tensor: OnDisk


@dataclass(frozen=True)
class AdapterTensors:
    adapter: Adapter
    updates: dict[tuple[str, int], dict[str, Held]] = field(default_factory=lambda: defaultdict(dict))
    """By role, for a module and the number of other wrappers around its own."""
    saved: dict[str, Held] = field(default_factory=dict)
    """Whole tensors, by the model's key."""
    frozen: list[str] = field(default_factory=list)
    """Those that give way to a trained copy."""


def take_adapters(source: Source, remapped: Remapped) -> tuple[Remapped, list[AdapterTensors]]:
    """And the source's keys without those of an adapter inside it."""
    taken = []
    for adapter in source.adapters:
        has_one_inside = any(_LORA.fullmatch(key) for key in remapped.origins)
        if has_one_inside and (adapter.may_be_inside or adapter.weights is None):
            remapped, tensors = _from_inside(source, remapped, adapter)
        elif has_one_inside:
            advice = f"To merge those inside, name the config alone: --adapter {adapter.config.url}"
            raise RequestError(
                f"{source.url} has adapters inside, and {adapter.url} has its own", advice=advice
            )
        elif adapter.weights is None:
            raise RequestError(
                f"{adapter.url} has no adapter_model.safetensors beside its {ADAPTER_CONFIG}, "
                f"and {source.url} has no adapter inside"
            )
        else:
            weights = adapter.weights
            tensors = _sorted(adapter, remap_keys(weights.url, weights.ranks, Recipe(source=weights.url)))
        taken.append(tensors)
    return remapped, taken


def _from_inside(source: Source, remapped: Remapped, adapter: Adapter) -> tuple[Remapped, AdapterTensors]:
    if len(remapped.ranks) > 1:
        advice = "Merge the ranks first, with --split and --replicate."
        raise RequestError(f"cannot merge adapters that lie on the ranks of {source.url}", advice=advice)
    (rank,) = remapped.ranks
    own = {key: tensor for key, tensor in rank.items() if _LORA.fullmatch(key) or _NAMED_COPY.fullmatch(key)}
    tensors = _sorted(adapter, Remapped([own], remapped.origins))
    names = {key: _plain_key(key) for key in (*rank, *remapped.dropped) if key not in own}
    if len({names[key] for key in rank if key not in own}) < len(rank) - len(own):
        raise RequestError(f"{source.url} has some tensors both inside peft's wrappers and outside them")
    base = replace(
        remapped,
        ranks=[{key: tensor for key, tensor in rank.items() if key not in own}],
        origins={key: origin for key, origin in remapped.origins.items() if key not in own},
    )
    return base.renamed(names), tensors


def _plain_key(key: str) -> str:
    return ".".join(step for step in key.removeprefix(_PREFIX).split(".") if step not in _WRAPPERS)


def _precedence(key: str) -> int:
    """Beside a trained copy, peft may save the frozen original and the copy again. It loads neither."""
    if ".original_module." in key:
        return 0
    return 1 if ".modules_to_save." in key and not _NAMED_COPY.fullmatch(key) else 2


def _sorted(adapter: Adapter, keys: Remapped) -> AdapterTensors:
    found, names = AdapterTensors(adapter), set()
    problems: list[Problem] = []
    for key, tensor in sorted(keys.ranks[0].items(), key=lambda item: _precedence(item[0])):
        assert isinstance(tensor, OnDisk)
        held, match = Held(keys.origins[key], tensor), _LORA.fullmatch(key) or _NAMED_COPY.fullmatch(key)
        names.add(match["name"] if match else None)
        if match and match.re is _LORA:
            module, role = match["module"], _ROLES.get(match["layer"] + (match["end"] or ""))
            if role is None or not tensor.dtype.castable:
                problems.append(
                    (held.origin, f"shardflow does not know what this {tensor.dtype} tensor does")
                )
            else:
                found.updates[_plain_key(module), module.split(".").count("base_layer")][role] = held
            continue
        name = _plain_key(f"{match['module']}.{match['end']}" if match else key)
        if (earlier := found.saved.get(name)) and _precedence(earlier.origin) < _precedence(key):
            found.frozen.append(earlier.origin)
        elif earlier:
            problems.append((held.origin, f"{earlier.origin} stands for the same tensor"))
        found.saved[name] = held
    if len(several := sorted(filter(None, names))) > 1:
        advice = f"Leave out all but one, as with --drop '*.{several[-1]}.*'. "
        advice += f"An embedding's also needs --drop '*.{several[-1]}'."
        raise RequestError(
            f"the checkpoint has several adapters, and could mean {either(several)}", advice=advice
        )
    if problems:
        raise RequestError(f"cannot merge the adapter {adapter.url}", problems)
    return found

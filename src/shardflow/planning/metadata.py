"""The metadata of the output's containers: the source's, under the names that its modules have now."""

from shardflow.formats import SAFETENSORS, TORCH, Format
from shardflow.formats.metadata import USUAL_FACTS, Metadata, ModuleFacts
from shardflow.index.entries import Path
from shardflow.mapping.key_rules import KeptNames, KeyRules, usual_unwrapping
from shardflow.mapping.yielding import named_by_rules
from shardflow.schema.manifest import KeyRecord
from shardflow.schema.recipe import Recipe
from shardflow.source.credentials import holds_a_credential
from shardflow.source.fetched import Source
from shardflow.wording import some

_ANY_TENSOR = "tensor"


def output_metadata(
    source: Source, keys: tuple[KeyRecord, ...], container: Format, recipe: Recipe
) -> tuple[Metadata, list[str]]:
    """And a warning for what is lost."""
    lost, notes = list(source.metadata.lost), {}
    for name, text in source.metadata.notes.items():
        if holds_a_credential(f"{name}={text}".encode()):
            lost.append(f"the note {name}, which looks like a credential")
        else:
            notes[name] = text
    modules = _renamed_modules(source, keys, recipe)
    if notes and container is not SAFETENSORS:
        lost.append(f"the notes {some(notes)}, which only safetensors holds")
        notes = {}
    if modules and container is not TORCH:
        unusual = (name or "the model itself" for (name,), facts in modules.items() if facts != USUAL_FACTS)
        lost.append(f"the module versions of {some(unusual)}, which only the torch format holds")
        modules = {}
    return Metadata(notes, modules), [f"metadata not carried over: {'; '.join(lost[:8])}"] if lost else []


def _renamed_modules(source: Source, keys: tuple[KeyRecord, ...], recipe: Recipe) -> dict[Path, ModuleFacts]:
    """A module goes where its own tensors went. Without any, it goes where the rules would send one.

    Where every module is at version 1, there is nothing that a loader would miss."""
    if all(facts == USUAL_FACTS for facts in source.metadata.modules.values()):
        return {}
    homes = {_module_of(key.source): _module_of(key.to[0]) for key in keys if key.to}
    emptied = {_module_of(key.source) for key in keys} - set(homes)
    rules = KeyRules(recipe)
    unwrapping = usual_unwrapping(source.ranks[0], recipe, KeptNames(named_by_rules(source, recipe)))
    renamed: dict[Path, ModuleFacts] = {}
    # A wrapper and the module inside it come to share a name. The inner one is later, and wins.
    for (*outer, name), facts in source.metadata.modules.items():
        path = (*outer, f"{name}.{_ANY_TENSOR}" if name else _ANY_TENSOR)
        (key, omission), old = rules.apply(path, unwrapping), _module_of(".".join(path))
        if old in homes:
            renamed[homes[old],] = facts
        elif omission is None and old not in emptied:
            renamed[_module_of(key),] = facts
    return {} if all(facts == USUAL_FACTS for facts in renamed.values()) else renamed


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]

"""Names for state that is stored by position. Shapes cannot tell gate from up, so the order must be sure."""

from collections.abc import Mapping
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.index.key_names import container_of, is_extra_state
from shardflow.index.tensors import OnDisk
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.key_rules import Reason
from shardflow.mapping.references import closest_class
from shardflow.models.skeleton import Skeleton, UnknownModelError
from shardflow.source.fetched import Source
from shardflow.training.saved_state import SavedState
from shardflow.wording import count

_BY_NAME = (
    "Save the optimizer with get_state_dict, or build it from named_parameters(), so that it has names."
)
_ASSUMED = (
    "the optimizer has no names. They are right only if it was built from model.parameters(), in that order"
)
_BUFFERS = (".running_mean", ".running_var")
_SETTLED = ("llama", "mistral", "qwen2", "qwen3")
"""Their parameters have the same order in every version of transformers whose shapes fit."""


def with_names(state: SavedState, source: Source, mapped: MappedSource) -> SavedState:
    """The numbers count through the groups, and within each follow the model's own order."""
    if not state.is_by_position:
        return state
    if twin := _left_out_twin(state, source, mapped):
        raise _refusal(source, f"it may as well be for what is left out, such as {twin}")
    sizes = [len(group.members) for group in state.groups]
    if source.training and source.training.trainer_state is not None and len(sizes) == 2:
        order = list(trainers_groups(_certain_parameters(source, mapped)))
    elif len(sizes) == 1:
        saved = _in_order_of_saving(source, mapped)
        order = [saved if [len(saved)] == sizes else list(_certain_parameters(source, mapped))]
    else:
        raise _refusal(source, f"nothing tells which parameters its {len(sizes)} groups hold")
    if (found := list(map(len, order))) != sizes:
        numbers = " and ".join(map(str, sizes)), " and ".join(map(str, found))
        raise _refusal(
            source, f"it has {numbers[0]} parameters, where the model has {numbers[1]}. Were some frozen?"
        )
    names = {
        number: name
        for group, own in zip(state.groups, order, strict=True)
        for number, name in zip(group.members, own, strict=True)
    }
    if strays := state.parameters.keys() - names.keys():
        raise _refusal(source, f"no group holds {count(len(strays), 'parameter')} that it has state for")
    return replace(
        state,
        parameters={names[number]: own for number, own in state.parameters.items()},
        groups=tuple(
            replace(group, members=tuple(own)) for group, own in zip(state.groups, order, strict=True)
        ),
        is_by_position=False,
        warnings=(_ASSUMED,) if len(sizes) == 1 else (),
    )


def _left_out_twin(state: SavedState, source: Source, mapped: MappedSource) -> str | None:
    """A tensor with the shape of some state, as in a frozen copy of the model."""
    shapes = {tensor.shape for own in state.parameters.values() for _, tensor in own.tensors.values()}
    kept, left_out = set(mapped.remapped.ranks[0].values()), mapped.remapped.left_out
    for path, entry in source.ranks[0].items():
        omission = left_out.get(name := ".".join(path))
        is_by_rule = omission is not None and omission.reason in (Reason.USER_DROP, Reason.UNSELECTED)
        if is_by_rule and isinstance(entry, OnDisk) and entry.shape in shapes and entry not in kept:
            return name
    return None


def trainers_groups(parameters: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Those with weight decay, and those without."""
    return [name for name in parameters if parameters[name]], [
        name for name in parameters if not parameters[name]
    ]


def live_model(mapped: MappedSource) -> Skeleton:
    """Raises UnknownModelError."""
    if (config := mapped.identity.description.config) is None:
        raise UnknownModelError("it has no config. Give the model's with --model")
    return closest_class(config, mapped.remapped.ranks[0])


def _certain_parameters(source: Source, mapped: MappedSource) -> Mapping[str, bool]:
    try:
        model = live_model(mapped)
    except UnknownModelError as error:
        raise _refusal(source, f"the order of the model's parameters is not known: {error}") from None
    config, installed = mapped.identity.description.config or {}, model.name.rpartition(" ")[2]
    trained_with = str(config.get("transformers_version", "an unknown version"))
    if "auto_map" in config:
        raise _refusal(source, "its config names code of its own, which may order the parameters otherwise")
    if config["model_type"] not in _SETTLED and trained_with.split(".")[:2] != installed.split(".")[:2]:
        fault = f"it was trained with transformers {trained_with}, whose order may not be that of {installed}"
        raise _refusal(source, fault, "Convert it where that version is installed.")
    return model.parameters


def _in_order_of_saving(source: Source, mapped: MappedSource) -> list[str]:
    """torch.save keeps a state dict's order, which is that of the parameters with the buffers among them."""
    if source.format != "torch" or source.manifest:
        return []
    tensors, origins = mapped.remapped.ranks[0], mapped.remapped.origins
    first_names = {tensor: key for key, tensor in reversed(tensors.items())}
    kept = {origins[key] for key in first_names.values() if tensors[key].dtype.castable}
    container = container_of(source.ranks[0])
    saved = (".".join(path) for path in source.ranks[0] if path[: len(container)] == container)
    return [name for name in saved if name in kept and not (name.endswith(_BUFFERS) or is_extra_state(name))]


def _refusal(source: Source, fault: str, advice: str = _BY_NAME) -> RequestError:
    return RequestError(
        f"the optimizer of {source.url} knows its parameters only by position", [fault], advice
    )

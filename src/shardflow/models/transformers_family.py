"""A family's table, derived from what transformers does to a model as it loads, cuts and saves it."""

import copy
import functools
import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardflow.index.boxes import whole
from shardflow.models.family import Family, Key
from shardflow.models.family_builder import FamilyBuilder, LiveTensor, OtherKey, Piece, by_layers
from shardflow.models.skeleton import Sample, Skeleton, UnknownModelError
from shardflow.models.tracing import trace
from shardflow.models.transformers_loader import Loader
from shardflow.models.transformers_plans import parallel_plans


def derive_family(loader: Loader, skeleton: Skeleton, sample: Sample, library: str) -> Family:
    model, plans, ties = loader.model, parallel_plans(loader.model), _ties(loader.model, skeleton)
    live = {
        key: LiveTensor(
            shape, plans.cuts.get(key), key in plans.experts, ties.get(key), not skeleton.needs(key)
        )
        for key, shape in skeleton.shapes.items()
    }
    keys, read = list(sample.shapes), list(_read(loader, sample))
    if sample.is_saved_form:
        not_saved, saved = [], read
    else:
        not_saved = [key for key in model._keys_to_ignore_on_save or () if key in live]
        saved = list(_saved(loader, keys, not_saved))
    builder = FamilyBuilder(live, [*saved, *read])
    live_keys, saved_keys = builder.live_keys(), _each_tensor_once(builder.other_keys(saved))
    known = {_packing(key) for key in (*live_keys, *saved_keys)}
    others = [key for key in builder.other_keys(read) if _packing(key) not in known]
    return Family(
        model_class=type(model).__name__,
        library=library,
        tensors=by_layers(builder.tensors()),
        live=by_layers(live_keys),
        saved=by_layers(saved_keys),
        read=by_layers(others),
        not_loaded=tuple(key for key in keys if not skeleton.has(key) and skeleton.passes_over(key)),
        not_saved=tuple(not_saved),
        no_tp=plans.no_tp,
    )


def _each_tensor_once(keys: Sequence[Key]) -> list[Key]:
    """A tied key whose original is not among them stands for it."""
    held = {key.holds for key in keys if not key.tied}
    return [key.model_copy(update={"tied": key.tied and key.holds in held}) for key in keys]


def _packing(key: Key) -> object:
    axis = key.along if key.split is None else key.split
    return key.name, key.holds, axis if len(key.holds) > 1 else 0, key.transposed, key.rotary


def _ties(model: Any, skeleton: Skeleton) -> dict[str, str]:
    """The original of each key that is tied to another."""
    declared = model.all_tied_weights_keys
    originals: dict[str, str] = {}
    groups: list[set[str]] = []
    for tie in skeleton.ties:
        touching = [group for group in groups if group & tie]
        groups = [*(group for group in groups if not group & tie), set(tie).union(*touching)]
    for group in groups:
        members = [key for key in skeleton.shapes if key in group]
        if members:
            first = min(members, key=lambda key: key in declared)
            originals |= {key: first for key in members if key != first}
    return originals


def _saved(loader: Loader, keys: Iterable[str], not_saved: Iterable[str]) -> Iterator[OtherKey]:
    """A prefix that the source has is saved again, as it would be after `from_pretrained`."""
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    saving = importlib.import_module("transformers.modeling_utils")
    rules = mapping.get_model_conversion_mapping(loader.model, add_legacy=False)
    if any(isinstance(rule, loading.PrefixChange) for rule in rules):
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        for key in keys:
            if key not in loader.shapes:
                loading.rename_source_key(key, renamings, [])
    model = copy.copy(loader.model)
    model._weight_conversions = [r for r in rules if not isinstance(r, loading.PrefixChange) or r.was_used()]
    wanted = loader.shapes.keys() - not_saved
    state = {key: value for key, value in model.state_dict().items() if key in wanted}
    kept = {key: loader.shapes[key] for key in saving.remove_tied_weights_from_state_dict(state, model)}
    for name, traced in trace(kept, lambda tensors: loading.revert_weight_conversion(model, tensors)).items():
        yield OtherKey(name, traced.shape, traced.pieces)


def _read(loader: Loader, sample: Sample) -> Iterator[OtherKey]:
    """The sample's keys, as `from_pretrained` would load them."""
    shapes = sample.shapes
    renamed, converted, _ = loader.sort(shapes)
    for key, name in renamed.items():
        box = whole(loader.shapes[name])
        yield OtherKey(key, loader.shapes[name], [Piece(name, box, box, False)])
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for first, group in converted.items():
        convert = functools.partial(loader.convert, first)
        for name, traced in trace({key: shapes[key] for key in group}, convert).items():
            for piece in traced.pieces:
                pieces[piece.key].append(piece.seen_from(name))
    for key, own in pieces.items():
        is_as_live = own == [Piece(key, whole(shapes[key]), whole(shapes[key]), False)]
        if sample.may_be_live and loader.shapes.get(key) == shapes[key] and not is_as_live:
            raise UnknownModelError(f"{key} has one name and shape in memory and on a disk, but other values")
        yield OtherKey(key, shapes[key], own)

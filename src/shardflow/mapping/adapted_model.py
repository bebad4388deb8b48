"""Where an adapter changes the model itself: a grown vocabulary, a head of its own, and the tokenizer."""

from collections.abc import Sequence, Set
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.layouts.hf import HF
from shardflow.mapping.adapter_keys import AdapterTensors
from shardflow.mapping.identify import layout_of
from shardflow.mapping.preparation import Prepared
from shardflow.mapping.references import skeleton_for
from shardflow.mapping.unpacking import commonest_float
from shardflow.models.configs import Config
from shardflow.models.skeleton import Skeleton
from shardflow.schema.recipe import Recipe
from shardflow.source.sidecars import own_first, with_config
from shardflow.wording import some


def adapted(prepared: Prepared, adapters: Sequence[AdapterTensors], recipe: Recipe) -> Prepared:
    for number, tensors in enumerate(adapters):
        prepared = _with_tokenizer(prepared, tensors)
        source, ranks = prepared.source, prepared.remapped.ranks
        if not tensors.saved or (skeleton := skeleton_for(source.description, ranks[0])) is None:
            continue
        is_whole = len(ranks) == 1 and layout_of(source, ranks, recipe) is HF
        if broken := _broken_ties(skeleton, tensors):
            untying = f"{tensors.adapter.url} unties {some(sorted(broken[0]))}"
            if number or not is_whole:
                raise RequestError(
                    untying, advice="Convert to one rank of hf first, and then merge it by itself."
                )
            prepared, skeleton = _untied(prepared, skeleton)
            if _broken_ties(skeleton, tensors) or "relative_attention_num_buckets" in (
                source.description.config or {}
            ):
                raise RequestError(f"{untying}, and this model's config cannot say just that")
        if is_whole:
            prepared = _reshaped(prepared, skeleton, tensors)
    return prepared


def _with_tokenizer(prepared: Prepared, tensors: AdapterTensors) -> Prepared:
    description, adapter = prepared.source.description, tensors.adapter
    if description.config is None:
        return prepared
    sidecars = own_first(adapter.sidecars, description.sidecars)
    replaced = [
        name
        for name, file in description.sidecars.items()
        if name not in sidecars or sidecars[name].data != file.data
    ]
    warnings = [f"the files of {adapter.url} are published in place of {some(replaced)}"] if replaced else []
    source = replace(prepared.source, description=replace(description, sidecars=sidecars))
    return replace(prepared, source=source, warnings=(*prepared.warnings, *warnings))


def _broken_ties(skeleton: Skeleton, tensors: AdapterTensors) -> list[Set[str]]:
    """peft trains a copy of each of `modules_to_save`, and that is tied to nothing outside itself."""
    settings = tensors.adapter.settings
    copies = {skeleton.own_name(key): settings.copied_module(key) for key in tensors.saved}
    broken = [tie for tie in skeleton.ties if len({copies.get(key) for key in tie}) > 1]
    return [] if settings.ensure_weight_tying else broken


def _untied(prepared: Prepared, skeleton: Skeleton) -> tuple[Prepared, Skeleton]:
    """One setting undoes all ties, so each tied key gets a tensor of its own."""
    keys, (rank,) = prepared.remapped, prepared.remapped.ranks
    prepared = _with_setting(prepared, "tie_word_embeddings", False)
    after = skeleton_for(prepared.source.description, rank) or skeleton
    held, originals = {skeleton.own_name(key): key for key in rank}, dict[str, str]()
    for tie in (tie for tie in skeleton.ties if tie not in after.ties and not tie.isdisjoint(held)):
        originals |= dict.fromkeys(sorted(tie - held.keys()), held[min(tie & held.keys())])
    ranks = [rank | {key: rank[original] for key, original in originals.items()}]
    origins = keys.origins | {key: keys.origins[original] for key, original in originals.items()}
    return replace(prepared, remapped=replace(keys, ranks=ranks, origins=origins)), after


def _reshaped(prepared: Prepared, skeleton: Skeleton, tensors: AdapterTensors) -> Prepared:
    """The adapter's tensor stands in the source where that has none, or one with another number of rows."""
    rank, origins = dict(prepared.remapped.ranks[0]), dict(prepared.remapped.origins)
    dtypes, held = dict(prepared.dtypes), {skeleton.own_name(key): key for key in rank}
    vocabulary = stated = _text_config(prepared.source.description.config or {}).get("vocab_size")
    for key, saved in tensors.saved.items():
        name, tensor = skeleton.own_name(key), saved.tensor
        tie = next((tie for tie in skeleton.ties if name in tie), {name})
        olds = [held[each] for each in sorted(tie) if each in held]
        if not olds and skeleton.has(key):
            dtypes[tensor] = commonest_float(rank) if tensor.dtype.castable else tensor.dtype
            rank[name], origins[name], held[name] = tensor, saved.origin, name
        for old in olds:
            shape = rank[old].shape
            if shape != tensor.shape and shape[:1] == (stated,) and shape[1:] == tensor.shape[1:]:
                dtypes[tensor] = dtypes.get(rank[old], rank[old].dtype)
                rank[old], vocabulary = tensor, tensor.shape[0]
    outer = (key for key in rank if not any(map(str.isdigit, key.split("."))))
    if vocabulary != stated and (short := [key for key in outer if rank[key].shape[:1] == (stated,)]):
        raise RequestError(
            f"{tensors.adapter.url} has a vocabulary of {vocabulary:,}, but lacks the grown {some(short)}",
            advice="Resize the base model as it was for training, and merge into that.",
        )
    prepared = replace(
        prepared, remapped=replace(prepared.remapped, ranks=[rank], origins=origins), dtypes=dtypes
    )
    return prepared if vocabulary == stated else _with_setting(prepared, "vocab_size", vocabulary)


def _text_config(config: Config) -> Config:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _with_setting(prepared: Prepared, name: str, value: object) -> Prepared:
    description = prepared.source.description
    config = dict(description.config or {})
    if (inner := _text_config(config)) is not config:
        config["text_config"] = {**inner, name: value}
    if inner is config or name in config or name == "tie_word_embeddings":
        config[name] = value
    return replace(prepared, source=replace(prepared.source, description=with_config(description, config)))

"""Asking transformers for the table of a family that has no built-in one."""

from collections.abc import Iterable

from shardflow.index.chunks import Chunked
from shardflow.index.entries import Rank
from shardflow.index.tensors import on_disk
from shardflow.mapping.references import from_transformers
from shardflow.models.configs import Config
from shardflow.models.family import Family
from shardflow.models.skeleton import Sample, Skeleton, UnknownModelError, best_fit
from shardflow.wording import some


def family_of(config: Config, rank: Rank, keeps_its_names: bool = False) -> Family:
    """For whole tensors. Raises UnknownModelError unless they are the config's model."""
    shapes = {key: tensor.shape for key, tensor in rank.items()}
    skeleton, found = best_fit(sorted(from_transformers(config), key=lambda s: _moved(s, shapes)), shapes)
    if found.faulty:
        raise UnknownModelError(f"{some(sorted(found.faulty), 2)} does not fit {skeleton.name}")
    stored = (on_disk(tensor)[0] for tensor in rank.values())
    is_dcp_or_torch = any(isinstance(each, Chunked) or each.storage is not None for each in stored)
    return _derived(skeleton, Sample(shapes, is_dcp_or_torch, keeps_its_names))


def family_of_ranks(config: Config, rank: Rank) -> Family:
    """A rank's shapes are not the model's, so only its keys choose among the config's classes."""
    skeleton = min(from_transformers(config), key=lambda each: len(each.shapes.keys() ^ rank))
    return _derived(skeleton, Sample({}, may_be_live=True))


def _moved(skeleton: Skeleton, keys: Iterable[str]) -> int:
    """A base model and a tied language model fit each other's keys, but only with another prefix."""
    return sum(
        key.endswith(f".{own}") or own.endswith(f".{key}") for key in keys if (own := skeleton.own_name(key))
    )


def _derived(skeleton: Skeleton, sample: Sample) -> Family:
    if skeleton.family is None:
        raise UnknownModelError(f"{skeleton.name} has no table")
    return skeleton.family(sample)

"""The remap stage: wrappers, legacy names and the user's rules. Every entry is accounted for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardflow.errors import NoWeightsError, RequestError
from shardflow.index.entries import Index, Rank, Shard, Unreadable, Value
from shardflow.index.key_names import is_adapter
from shardflow.mapping.key_rules import (
    NOTHING_KEPT,
    KeptNames,
    KeyRules,
    Omission,
    Reason,
    UnusedRule,
    Unwrapping,
    usual_unwrapping,
)
from shardflow.schema.recipe import Recipe
from shardflow.wording import Problem, count, number_ranges, some


@dataclass(frozen=True)
class Remapped:
    ranks: list[Rank] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)
    """The source's name for each key."""
    steps: dict[str, list[str]] = field(default_factory=dict)
    """What the default remap did to the name, by the source's name, where it did anything."""
    values: dict[str, tuple[str, Value]] = field(default_factory=dict)
    """The entries that passed the rules but are no tensors, with the source's name for each."""
    left_out: dict[str, Omission] = field(default_factory=dict)
    """By the source's name."""
    dropped: set[str] = field(default_factory=set)
    """Keys that the user asked to lose, so their absence is no fault."""
    own_keys: set[str] = field(default_factory=set)
    """Those that the default remap left, because the model calls them so."""
    before_rename: Mapping[str, str] = field(default_factory=dict)
    """By the name that --rename gave, the one that it found, where the two differ."""
    unused_rules: tuple[UnusedRule, ...] = ()
    """Faults, but they do not keep the next steps from finding theirs."""

    def renamed(self, names: Mapping[str, str]) -> Remapped:
        return replace(
            self,
            ranks=[{names.get(key, key): tensor for key, tensor in rank.items()} for rank in self.ranks],
            origins={names.get(key, key): origin for key, origin in self.origins.items()},
            dropped={names.get(key, key) for key in self.dropped},
        )

    def without(self, keys: Iterable[str], reason: Reason) -> Remapped:
        gone = {key: self.origins[key] for key in keys}
        return replace(
            self,
            ranks=[{key: tensor for key, tensor in rank.items() if key not in gone} for rank in self.ranks],
            origins={key: origin for key, origin in self.origins.items() if key not in gone},
            left_out=self.left_out | dict.fromkeys(gone.values(), Omission(reason)),
        )

    def warnings(self) -> Iterator[str]:
        if state := self._left_out_as(Reason.TRAINING_STATE):
            keys = count(len(state), "key")
            yield f"weights only: cannot resume training ({keys} of training state dropped)"
        if unused := self._left_out_as(Reason.NOT_LOADED):
            yield (
                f"dropped, because transformers does not load them: {some(unused)}. "
                "To keep them, give --layout transformers with --replicate"
            )
        if drafts := self._left_out_as(Reason.DRAFT):
            yield (
                f"dropped {count(len(drafts), 'key')} for multi-token prediction, such as {drafts[0]}. "
                "The main model does not use them, but speculative decoding with them needs the source"
            )
        classes = {key: self.left_out[key].detail for key in self._left_out_as(Reason.NOT_A_TENSOR)}
        if arrays := [key for key, name in classes.items() if "numpy" in name and "scalar" not in name]:
            yield f"NumPy arrays are not tensors, and were dropped: {some(arrays)}"
        if adapters := list(filter(is_adapter, self._left_out_as(Reason.USER_DROP, Reason.UNSELECTED))):
            yield f"dropped LoRA adapters, so the output is the base model: {some(adapters)}"

    def _left_out_as(self, *reasons: Reason) -> list[str]:
        return [key for key, omission in self.left_out.items() if omission.reason in reasons]


def remap_keys(
    url: str,
    indexes: list[Index],
    recipe: Recipe,
    unwrapping: Unwrapping | None = None,
    kept: KeptNames = NOTHING_KEPT,
) -> Remapped:
    """A comparison chooses the unwrapping itself, and can do with plain values alone."""
    rules, result = KeyRules(recipe), Remapped()
    problems: list[Problem] = []
    for index in indexes:
        problems += _add_rank(result, index, rules, unwrapping or usual_unwrapping(index, recipe, kept))
    problems += _unequal(result.ranks)
    headline, unused = f"cannot take the weights of {url}", rules.unused()
    if not problems and (result.origins or (unwrapping and result.values)):
        return replace(result, before_rename=rules.before_rename, unused_rules=unused)
    nothing_matched = not (problems or result.dropped or unwrapping) and len(unused) == rules.number
    if nothing_matched and (not recipe.select or all(isinstance(e, Value) for e in indexes[0].values())):
        others = f", only {some(result.left_out)}" if result.left_out else ""
        raise NoWeightsError(headline, [f"it holds no tensors{others}"])
    raise RequestError(headline, [*map(str, unused), *problems] or ["the rules leave no tensor"])


def _add_rank(result: Remapped, index: Index, rules: KeyRules, unwrapping: Unwrapping) -> list[Problem]:
    """Each entry becomes a tensor of the new rank, is left out, or is a problem."""
    rank: Rank = {}
    problems: list[Problem] = []
    for path, entry in index.items():
        original = ".".join(path)
        key, omission = rules.apply(path, unwrapping)
        if omission is not None:
            result.left_out[original] = omission
            if omission.reason is Reason.USER_DROP:
                result.dropped.add(key)
        elif isinstance(entry, Value):
            result.left_out[original] = Omission(Reason.NOT_A_TENSOR, entry.kind)
            is_taken = key in result.values and result.values[key][0] != original
            result.values.setdefault(original if is_taken else key, (original, entry))
        elif isinstance(entry, Unreadable):
            problems.append((key, f"{entry.reason} (or leave it out with --drop)"))
        elif isinstance(entry, Shard):
            problems.append(
                (key, "one rank's share of a DTensor, in a file that is not named as one of several")
            )
        elif not key and original:
            problems.append((original, "would get an empty name"))
        elif key in rank:
            problems.append((key, f"both {result.origins[key]} and {original} would get this name"))
        else:
            rank[key] = entry
            result.origins.setdefault(key, original)
            if key != original and rules.recipe.default_remap:
                result.steps[original] = unwrapping.steps(path)
            if rules.recipe.default_remap and unwrapping.kept.is_own and (own := unwrapping.own_key(path)):
                result.own_keys.add(own)
    result.ranks.append(rank)
    return problems


def _unequal(ranks: list[Rank]) -> list[Problem]:
    """Every layout gives all its ranks the same keys and dtypes. Its table tells what shapes they have."""
    problems: list[Problem] = []
    for key in dict.fromkeys(key for rank in ranks for key in rank) if len(ranks) > 1 else ():
        if absent := [number for number, rank in enumerate(ranks) if key not in rank]:
            problems.append((key, f"missing from rank {number_ranges(absent)}"))
        elif odd := [number for number, rank in enumerate(ranks) if rank[key].dtype != ranks[0][key].dtype]:
            problems.append((key, unlike_ranks(ranks, key, odd[0])))
    return problems


def unlike_ranks(ranks: list[Rank], key: str, odd: int) -> str:
    first, other = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (ranks[0][key], ranks[odd][key]))
    return f"{first} on rank 0, but {other} on rank {odd}"

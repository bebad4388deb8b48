"""Rows for the keys that no table has: by a layout file, the user's flags or a manifest."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from shardflow.index.entries import Rank
from shardflow.index.key_names import looks_fused, matches
from shardflow.index.tensors import Tensor
from shardflow.layouts.declaration import Rule
from shardflow.layouts.table import COPY, Padding
from shardflow.mapping.identity import Identity
from shardflow.mapping.keymap import extra_row
from shardflow.mapping.rows import Entry
from shardflow.models.model import Axis, axis_of
from shardflow.schema.recipe import Recipe
from shardflow.schema.values import parse_split
from shardflow.wording import Problem, some


class LooseKeys:
    """`--replicate '*'` yields to every other rule; other overlaps must agree."""

    def __init__(
        self, identity: Identity, rank: Rank, recipe: Recipe, recorded: Mapping[str, int | None]
    ) -> None:
        """`recorded` holds the splits that the source's own manifest gives."""
        self._identity, self._recorded, self._tp = identity, recorded, identity.form.tp
        self._rank = rank
        self._flags: dict[str, tuple[str, int | None]] = {
            f"--split {r}": parse_split(r) for r in recipe.split
        }
        self._flags |= {f"--replicate {glob}": (glob, COPY) for glob in recipe.replicate}
        self._otherwise: list[int | None] = [COPY] if self._flags.pop("--replicate *", None) else []
        self._unused = dict.fromkeys(self._flags)
        self._problems: list[Problem] = []
        self.unknown: list[str] = []
        """Keys with no rule. They are arranged as copies, which is right only on one rank."""

    @property
    def problems(self) -> list[Problem]:
        return self._problems + [f"{flag} matches no key that needs a rule" for flag in self._unused]

    def entry(self, key: str, tensor: Tensor) -> Entry:
        if (rule := self._declared(key, tensor)) is not None:
            return self._by_rule(key, tensor, rule)
        layout, stated = self._identity.layout, self._stated(key, tensor)
        usual = [
            split
            for glob, split in layout.extra_keys.splits.items()
            if self._identity.model and matches(key, glob)
        ]
        splits = stated or usual or self._otherwise
        splits = [self._recorded[key]] if key in self._recorded else splits
        if stated and key in self._recorded and stated != splits:
            fact = "copied" if splits[0] is None else f"split on dim {splits[0]}"
            self._problems.append(
                (key, f"its manifest says it was {fact}. To change that, merge to one rank first")
            )
        if self._identity.quantised and self._tp > 1:  # it may only be cut where it is joined
            splits = [0 if tensor.dtype.packed_shape is None else COPY]
        if not splits:
            self.unknown.append(key)
        row = extra_row(key, splits[0] if splits and splits[0] in range(len(tensor.shape)) else COPY)
        return row, {row.parts[0]: _own_axes(tensor, row.split, self._tp)}

    def _stated(self, key: str, tensor: Tensor) -> list[int | None]:
        found = {flag: split for flag, (glob, split) in self._flags.items() if matches(key, glob)}
        for flag, split in found.items():
            self._unused.pop(flag, None)
            self._fits(key, tensor, flag, split)
        splits = list({s if s is None else s % max(len(tensor.shape), 1) for s in found.values()})
        if len(splits) > 1:
            self._problems.append((key, f"{' and '.join(found)} disagree"))
        return splits

    def _fits(self, key: str, tensor: Tensor, rule: str, split: int | None) -> bool:
        dims = len(tensor.shape)
        if split is None or (-dims <= split < dims and tensor.dtype.packed_shape is None):
            return True
        self._problems.append((key, f"{rule} does not fit its {tensor.dtype} {list(tensor.shape)}"))
        return False

    def _declared(self, key: str, tensor: Tensor) -> Rule | None:
        layout = self._identity.layout
        if self._identity.quantised:
            return None
        if layout.own_rules:
            own = layout.own_rules.rule(key, self._rank, self._tp)
            return own if self._fits(key, tensor, f"{layout.name}'s split", own.split) else Rule(split=None)
        if (declaration := layout.declaration) is None:
            return None
        found = {glob: rule for glob, rule in declaration.tensors.items() if matches(key, glob)}
        if len(set(found.values())) > 1:
            self._problems.append((key, f"{' and '.join(found)} in {declaration.name} disagree"))
        for glob, rule in found.items():
            fits = self._fits(key, tensor, f"the split of {glob} in {declaration.name}", rule.split)
            return rule if fits else Rule(split=None)
        return None

    def _by_rule(self, key: str, tensor: Tensor, rule: Rule) -> Entry:
        if rule.split is None:
            row = extra_row(key, COPY)
            return row, {row.parts[0]: _own_axes(tensor, COPY, self._tp)}
        split = rule.split % len(tensor.shape)
        axes = _own_axes(tensor, split, self._tp)
        cuts = self._cuts(key, rule, axes[split])
        row = replace(extra_row(key, split, len(cuts)), repeats=rule.repeat)
        if rule.pad is not None:
            row = replace(row, padding=Padding(), length=Padding().length(rule.pad, self._tp))
        return row, {
            part: (*axes[:split], cut, *axes[split + 1 :]) for part, cut in zip(row.parts, cuts, strict=True)
        }

    def _cuts(self, key: str, rule: Rule, whole: Axis) -> list[Axis]:
        """The split axis of each part. `whole` is that of all ranks' tensors together."""
        if rule.pad is not None:
            return [replace(whole, count=rule.pad)]
        if rule.heads is None:
            parts = rule.parts or 1
            if whole.count % parts:
                self._problems.append(
                    (key, f"its {whole.count} {whole.noun} do not make {parts} equal parts")
                )
            return [replace(whole, count=whole.count // parts)] * parts
        shared = [rule.repeat and (number > 0 or len(rule.heads) == 1) for number in range(len(rule.heads))]
        held = sum(
            max(n, self._tp) if repeated else n for n, repeated in zip(rule.heads, shared, strict=True)
        )
        if whole.count % held:
            self._problems.append((key, f"its {whole.count} {whole.noun} do not make {held} equal heads"))
        return [
            Axis(n, "heads", whole.count // held, each) for n, each in zip(rule.heads, shared, strict=True)
        ]


def advice_on_rules(unknown: Iterable[str]) -> str:
    """--split gives each rank one block, so the first rank would get all of a fused tensor's first part."""
    if fused := list(filter(looks_fused, unknown)):
        return (
            f"These look fused, and --split would cut across their parts: {some(fused)}.\n"
            "Describe the model in a layout file, with `parts` or `heads` for such keys."
        )
    return (
        "Cover such keys with --split GLOB:DIM, --replicate GLOB or --drop GLOB.\n"
        "--split cuts equal blocks. For a fused tensor, or to keep heads whole, write a layout file."
    )


def _own_axes(tensor: Tensor, split: int | None, tp: int) -> tuple[Axis, ...]:
    dims = len(tensor.shape)
    return tuple(axis_of(n * tp if axis == split else n, axis, dims) for axis, n in enumerate(tensor.shape))

"""A moment is a slot of its weight: it gets the weight's row, and so follows it through every change."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardflow.formats.torch_writer import Held
from shardflow.index.dtypes import DType
from shardflow.index.key_names import container_of, without_wrappers
from shardflow.index.tensors import Tensor
from shardflow.layouts.table import COPY, Constant, Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement, Weight, extra_row
from shardflow.models.model import axis_of
from shardflow.source.fetched import Source
from shardflow.training.plain_values import Scalar
from shardflow.training.saved_state import Group, ParameterState, SavedState, Settings
from shardflow.wording import Problem

_WHOLE_ONLY = "is factored or quantised, so the parameter can be neither cut, fused nor reordered"


def state_key(parameter: str, name: str) -> str:
    return f"optimizer.state.{parameter}.{name}"


@dataclass
class Slots:
    """The key map's two sides, as the slots are added to them."""

    mapped: MappedSource
    after: Arrangement
    problems: list[Problem]
    _source_rows: dict[str, Row] = field(default_factory=dict)
    _target_rows: list[Row] = field(default_factory=list)
    _constants: list[Constant] = field(default_factory=list)
    _tensors: dict[str, tuple[str, Tensor]] = field(default_factory=dict)
    _weights: dict[str, Weight] = field(default_factory=dict)
    _dtypes: dict[str, DType] = field(default_factory=dict)
    """Where the output's differs."""

    def read(self, row: Row, name: str, origin: str, tensor: Tensor) -> None:
        """The source has this tensor for a slot of the row's weights."""
        own = _slot_row(row, state_key(row.key, name), name)
        self._source_rows[own.key], self._tensors[own.key] = own, (origin, tensor)
        for part, slot in zip(row.parts, own.parts, strict=True):
            self._weights[slot] = replace(self.mapped.arrangement.weights[part], dtype=tensor.dtype)

    def read_masters(self, name: str) -> None:
        """The source's weights are the masters, whatever the output's are cast to."""
        keys = self.mapped.remapped
        for row in (row for row in self.mapped.arrangement.rows if not self.has(row, name)):
            self.read(row, name, keys.origins[row.key], keys.ranks[0][row.key])

    def has(self, row: Row, name: str) -> bool:
        return all(part in self._weights for part in _slot_row(row, "", name).parts)

    def write(self, row: Row, name: str, key: str, dtype: DType | None = None) -> Held:
        """The output gets that slot of the row's weights under this key."""
        self._target_rows.append(own := _slot_row(row, key, name))
        self._dtypes |= dict.fromkeys(own.parts, dtype) if dtype else {}
        if len({self._dtypes.get(part, self._weights[part].dtype) for part in own.parts}) > 1:
            self.problems.append((key, "cannot fuse parts of different dtypes"))
        return Held(key)

    def copy(self, key: str, origin: str, tensor: Tensor) -> Held:
        """A tensor that follows no weight."""
        self._target_rows.append(row := extra_row(key, COPY))
        self._source_rows[key], self._tensors[key] = row, (origin, tensor)
        axes = tuple(axis_of(length, number, len(tensor.shape)) for number, length in enumerate(tensor.shape))
        self._weights[row.parts[0]] = Weight(axes, tensor.dtype)
        return Held(key)

    def constant(self, key: str, dtype: DType, shape: tuple[int, ...], data: bytes) -> Held:
        self._constants.append(Constant(key, dtype, shape, data, "the source's value"))
        return Held(key)

    def finish(self) -> tuple[MappedSource, Arrangement, list[str]]:
        """And the source's names of the tensors for which the output has no place."""
        before, keys, after = self.mapped.arrangement, self.mapped.remapped, self.after
        wanted = {part for row in self._target_rows for part in row.parts}
        rows = [row for row in self._source_rows.values() if not wanted.isdisjoint(row.parts)]
        weights = {part: self._weights[part] for row in rows for part in row.parts}
        used = {row.key: self._tensors[row.key] for row in rows}
        keys = replace(
            keys,
            ranks=[keys.ranks[0] | {key: tensor for key, (_, tensor) in used.items()}],
            origins=keys.origins | {key: origin for key, (origin, _) in used.items()},
        )
        before = replace(before, rows=(*before.rows, *rows), weights=before.weights | weights)
        written = {
            part: replace(each, dtype=self._dtypes.get(part, each.dtype)) for part, each in weights.items()
        }
        after = replace(
            after,
            rows=(*after.rows, *self._target_rows),
            weights=after.weights | written,
            constants=(*after.constants, *self._constants),
        )
        unused = [origin for key, (origin, _) in self._tensors.items() if key not in used]
        return replace(self.mapped, remapped=keys, arrangement=before), after, unused


def _slot_row(row: Row, key: str, name: str) -> Row:
    holds = tuple(f"{part}\0{name}" for part in row.parts)
    return replace(row, key=key, holds=holds, tied=False, in_file=None)


@dataclass(frozen=True)
class Trained:
    """A parameter of an optimizer."""

    name: str
    """In the source."""
    row: Row
    group: int
    settings: Settings
    state: ParameterState
    is_element_wise: bool


@dataclass(frozen=True)
class Optimizer:
    """The state under the output's names. Tensors are there as their keys."""

    state: dict[str, dict[str, object]]
    groups: list[Group]
    """Those of the source, in its order."""


def rows_by_name(source: Source, mapped: MappedSource, further: Iterable[Row]) -> dict[str, Row | None]:
    """By each name that an optimizer may know a weight by. None for a weight that is left out."""
    before, keys = mapped.arrangement, mapped.remapped
    container = "".join(f"{name}." for name in container_of(source.ranks[0]))
    found: dict[str, Row | None] = {}
    for row in reversed([row for row in further if all(part in before.weights for part in row.parts)]):
        found[row.key] = row
    own: dict[str, Row | None] = dict.fromkeys(keys.left_out) | {
        keys.origins[row.key]: row for row in before.rows
    }
    return found | own | {without_wrappers(name.removeprefix(container)): row for name, row in own.items()}


def carry_optimizer(
    slots: Slots, saved: SavedState, names: Mapping[str, Row | None], parameters: Sequence[Row], is_cut: bool
) -> Optimizer:
    """As torch's optimizers keep it."""
    state: dict[str, dict[str, object]] = {}
    members: list[list[str]] = [[] for _ in saved.groups]
    for each in trained_rows(slots, saved, names, parameters, is_cut):
        members[each.group].append(each.row.key)
        state |= {each.row.key: fields} if (fields := _fields(slots, each)) else {}
    return Optimizer(
        state, [Group(g.settings, tuple(own)) for g, own in zip(saved.groups, members, strict=True)]
    )


def trained_rows(
    slots: Slots, saved: SavedState, names: Mapping[str, Row | None], parameters: Sequence[Row], is_cut: bool
) -> list[Trained]:
    """`parameters` are the rows of the output as its optimizer sees them. `is_cut` if that shards them."""
    owners, found = dict(_owners(slots, saved, names)), []
    for row in parameters:
        own = [owners.get(part) for part in row.parts]
        if (first := next(filter(None, own), None)) is None:
            continue
        if fault := _difference(first, own):
            slots.problems.append(
                (row.key, f"it is one parameter in the output, but its parts differ in {fault}")
            )
        elif not first.is_element_wise and (is_cut or _geometry(row) != _geometry(first.row)):
            slots.problems.append((first.name, f"its state ({', '.join(first.state.tensors)}) {_WHOLE_ONLY}"))
        else:
            found.append(replace(first, row=row))
    placed = {part for row in parameters for part in row.parts}
    lost = (owner.name for part, owner in owners.items() if part not in placed)
    slots.problems += [
        (name, "it is trained, but is no parameter of the output") for name in dict.fromkeys(lost)
    ]
    return found


def _owners(
    slots: Slots, saved: SavedState, names: Mapping[str, Row | None]
) -> Iterator[tuple[str, Trained]]:
    """By canonical tensor."""
    groups = {name: number for number, group in enumerate(saved.groups) for name in group.members}
    slots.problems += [
        (name, "it has state, but is in no group") for name in saved.parameters if name not in groups
    ]
    seen: dict[str, Row] = {}
    for name, group in groups.items():
        if (known := name if name in names else without_wrappers(name)) not in names:
            slots.problems.append((name, "the optimizer has it, but the model has no such weight"))
        if (row := names.get(known)) is None:
            continue
        if other := next((seen[part] for part in row.parts if part in seen), None):
            if other.parts == row.parts:
                slots.problems.append(
                    (name, f"the optimizer has it apart from {other.key}, to which it is tied")
                )
            continue
        seen |= dict.fromkeys(row.parts, row)
        state, shape = (
            saved.parameters.get(name, ParameterState()),
            slots.mapped.arrangement.stored_shape(row),
        )
        is_element_wise = all(
            each.shape == shape and each.dtype.castable for _, each in state.tensors.values()
        )
        if misfit := _misfit(state, shape):
            slots.problems.append((name, misfit))
            continue
        for slot, (origin, tensor) in state.tensors.items() if is_element_wise else ():
            slots.read(row, slot, origin, tensor)
        owner = Trained(name, row, group, saved.groups[group].settings, state, is_element_wise)
        yield from dict.fromkeys(row.parts, owner).items()


def _misfit(state: ParameterState, shape: tuple[int, ...]) -> str:
    """Adam's moments always have their weight's shape."""
    for slot in ("exp_avg", "exp_avg_sq"):
        if slot in state.tensors and (found := state.tensors[slot][1].shape) != shape:
            return f"its {slot} is {list(found)}, but the weight is {list(shape)}"
    return ""


def _difference(first: Trained, others: Sequence[Trained | None]) -> str:
    for other in others:
        if other is None:
            return "whether they are trained"
        if other.group != first.group:
            return "their groups"
        if (other.state.tensors.keys(), other.is_element_wise) != (
            first.state.tensors.keys(),
            first.is_element_wise,
        ):
            return "their kinds of state"
        if other.state.scalars != first.state.scalars:
            return "their steps"
    return ""


def _geometry(row: Row) -> object:
    return row.parts, row.order, row.groups, row.transposed, row.leading, row.padding and row.length


def _fields(slots: Slots, owner: Trained) -> dict[str, object]:
    row = owner.row
    fields: dict[str, object] = {}
    for name, value in owner.state.scalars.items():
        if (
            name == "step"
            and isinstance(value, int)
            and "exp_avg_sq" in owner.state.tensors
            and owner.is_element_wise
        ):
            value = Scalar.of(value)  # as torch's Adam needs it, where FusedAdam has an integer
        fields[name] = (
            slots.constant(state_key(row.key, name), value.dtype, (), value.data)
            if isinstance(value, Scalar)
            else value
        )
    for name, (origin, tensor) in owner.state.tensors.items():
        key = state_key(row.key, name)
        fields[name] = (
            slots.write(row, name, key) if owner.is_element_wise else slots.copy(key, origin, tensor)
        )
    return fields

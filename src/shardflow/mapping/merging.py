"""Merging adapters: each becomes an operand, and the tensors that it changes get formulas."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.index.boxes import Shape
from shardflow.index.entries import Rank
from shardflow.index.tensors import LowRank, Repeated, Tensor
from shardflow.layouts.hf import HF
from shardflow.layouts.table import Form, Row
from shardflow.mapping.adapter_keys import AdapterTensors, Held
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.formulas import Formula, Read, Rescaled, Statistic, Sum
from shardflow.mapping.keymap import Arrangement, Operand, Weight
from shardflow.mapping.low_rank import low_rank
from shardflow.mapping.model_keys import transformers_rows
from shardflow.mapping.references import skeleton_for
from shardflow.mapping.tabulation import table
from shardflow.models.configs import HF_FAMILIES
from shardflow.models.skeleton import Kind, Skeleton
from shardflow.wording import Problem, count, some

_NUMBERS = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def merged(mapped: MappedSource, adapters: Sequence[AdapterTensors]) -> MappedSource:
    """One after the other, as if each result were the next one's base."""
    if not adapters:
        return mapped
    rows: dict[str, Row] = {}
    for row in (*transformers_rows(mapped), *_own_rows(mapped)):
        if all(part in mapped.arrangement.weights for part in row.parts):
            rows.setdefault(row.key, row)
    model, skeleton = mapped.identity.model, None
    if not (model and model.family in HF_FAMILIES):  # these have only linear layers
        skeleton = skeleton_for(mapped.identity.description, mapped.remapped.ranks[0])
    for tensors in adapters:
        mapped = _Merge(mapped, tensors, rows, skeleton).run()
    steps = (*mapped.computation.steps, f"merged with {count(len(adapters), 'adapter')}")
    return replace(mapped, computation=replace(mapped.computation, steps=steps))


def _own_rows(mapped: MappedSource) -> Iterator[Row]:
    """Whole tensors, for an adapter that was trained on the source's own names."""
    identity = mapped.identity
    if identity.layout is not HF:
        yield from (
            row for row, _ in table(identity.layout, identity.model, Form(options=identity.form.options))
        )


class _Merge:
    """Of one adapter."""

    def __init__(
        self,
        mapped: MappedSource,
        tensors: AdapterTensors,
        rows: Mapping[str, Row],
        skeleton: Skeleton | None,
    ) -> None:
        self._mapped, self._tensors, self._rows, self._skeleton = mapped, tensors, rows, skeleton
        self._settings, self._base = tensors.adapter.settings, replace(mapped.arrangement, form=Form())
        self._number = len(mapped.computation.operands) + 1
        self._rank: Rank = {}
        self._own_rows: list[Row] = []
        self._weights: dict[str, Weight] = {}
        self._formulas: dict[str, Formula] = dict(mapped.computation.formulas)
        self._with_products = set(mapped.computation.with_products)
        self._absorbed = dict(mapped.absorbed)
        self._problems: list[Problem] = []
        self._warnings: list[str] = []
        self._replaced: set[str] = set()
        """Canonical tensors."""
        self._updates: dict[str, LowRank] = {}
        """By the model's key."""

    def run(self) -> MappedSource:
        for key, held in self._tensors.saved.items():
            self._replace(key, held)
        for target in self._targets():
            self._update(*target)
        self._problems += [*self._unclear_squares(), *self._unclear_ties(), *self._missing_copies()]
        url, mapped = self._tensors.adapter.url, self._mapped
        if self._problems or not self._rank:
            advice = (
                "Is it an adapter of this model? For another head, give that model's config with --model."
            )
            raise RequestError(f"cannot merge the adapter {url}", self._problems or ["it is empty"], advice)
        own = Arrangement(HF, Form(), tuple(self._own_rows), self._weights)
        computation = replace(
            mapped.computation,
            operands=(*mapped.computation.operands, Operand(url, [self._rank], own, is_adapter=True)),
            formulas=self._formulas,
            with_products=self._with_products,
        )
        self._absorbed |= dict.fromkeys(self._tensors.frozen, ((), "dropped: the adapter has a trained copy"))
        warnings = [*mapped.warnings, *self._warnings, *self._tie_warnings(), *self._gaps()]
        return replace(mapped, computation=computation, absorbed=self._absorbed, warnings=warnings)

    def _row(self, key: str, origin: str, shape: Shape | None = None) -> Row | None:
        """The model's, if it has that tensor, and in that shape."""
        row = self._rows.get(key) or self._rows.get(
            self._skeleton.own_name(key) if self._skeleton else HF.table.prefix + key
        )
        if row is None:
            self._problems.append((origin, "the model has no such tensor"))
        elif shape is not None and shape != (own := self._base.stored_shape(row)):
            self._problems.append((origin, f"{list(shape)}, but the model's is {list(own)}"))
            return None
        return row

    def _add(self, row: Row, tensor: Tensor, mark: str) -> dict[str, Read]:
        """Lays the tensor out as the model's row is. Rows with one mark hold the same canonical tensors."""
        names = {part: f"{part}\0{mark}" for part in row.parts}
        self._own_rows.append(own := replace(row, key=f"{row.key} ({mark})", holds=tuple(names.values())))
        self._rank[own.key] = tensor
        self._weights |= {names[p]: replace(self._base.weights[p], dtype=tensor.dtype) for p in row.parts}
        return {part: Read(name, self._number) for part, name in names.items()}

    def _replace(self, key: str, held: Held) -> None:
        if row := self._row(key, held.origin, held.tensor.shape):
            old, new = self._base.weights[row.parts[0]].dtype, held.tensor.dtype
            if old != new and not (old.castable and new.castable):
                self._problems.append((held.origin, f"{new}, but the model's is {old}"))
            if not self._formulas.keys().isdisjoint(set(row.parts) - self._replaced):
                self._warnings.append(
                    f"the adapter has all of {key}, which replaces what was averaged or merged before"
                )
            self._replaced.update(row.parts)
            self._formulas |= self._add(row, held.tensor, "saved")
            self._with_products -= set(row.parts)
            self._absorbed[held.origin] = row.parts, "taken from the adapter"

    def _targets(self) -> Iterator[tuple[str, str, dict[str, Held]]]:
        """Each update with the model's key, and with the name that the config's patterns match.

        peft wraps a module once for each of its targeted parameters in turn, and leaves their names out."""
        parameters: dict[str, list[str]] = defaultdict(list)
        if self._settings.target_parameters:
            for key in filter(
                self._settings.targets_parameter, self._skeleton.shapes if self._skeleton else self._rows
            ):
                parameters[key.rpartition(".")[0]].append(key)
        depths: dict[str, list[int]] = defaultdict(list)
        for module, depth in self._tensors.updates:
            depths[module].append(depth)
        for (module, depth), held in self._tensors.updates.items():
            keys = parameters.get(module, [])
            if sorted(depths[module]) != list(range(len(keys) or 1)):
                found = f"{count(len(depths[module]), 'update')} for {count(len(keys), 'targeted parameter')}"
                self._problems.append((module, f"the adapter has {found}"))
            elif keys:
                yield keys[-1 - depth], keys[-1 - depth], held
            else:
                yield f"{module}.weight", module, held

    def _update(self, key: str, name: str, held: dict[str, Held]) -> None:
        origin = next(iter(held.values())).origin
        if (row := self._row(key, origin)) is None:
            return
        is_transposed = self._kind(key) in ("conv1d", "transposed experts")
        if len(self._base.stored_shape(row)) == 3:
            is_transposed = is_transposed or self._settings.has_old_experts
        elif self._skeleton is None and self._mapped.identity.model is None:
            is_transposed = bool(self._settings.fan_in_fan_out)
        update = low_rank(held, name, self._base.stored_shape(row), self._settings, is_transposed)
        if isinstance(update, str) or not self._base.weights[row.parts[0]].dtype.castable:
            self._problems.append(
                (name, update if isinstance(update, str) else "its weight is no plain float")
            )
            return
        self._updates[key] = update
        self._absorbed |= dict.fromkeys((each.origin for each in held.values()), (row.parts, "merged"))
        self._plus(self._add(row, update, f"update of {key}"), 1.0)
        self._with_products.update(row.parts)
        if magnitudes := held.get("magnitudes"):
            self._rescale(row, update, magnitudes)
        bias = held.get("bias")
        if bias and (own := self._row(f"{key.removesuffix('weight')}bias", bias.origin, bias.tensor.shape)):
            self._plus(self._add(own, bias.tensor, "update"), update.scale)
            self._absorbed[bias.origin] = own.parts, "merged"

    def _plus(self, reads: dict[str, Read], weight: float) -> None:
        for part, read in reads.items():
            self._formulas[part] = Sum(((1.0, self._formulas.get(part, Read(part))), (weight, read)))

    def _rescale(self, row: Row, update: LowRank, magnitudes: Held) -> None:
        """Each output gets its own length."""
        outputs = int(update.transposed)
        axis = 1 - outputs if row.transposed else outputs
        vector = magnitudes.tensor
        if row.stack or vector.shape != (update.shape[outputs],) or (row.fused > 1 and row.axis != axis):
            fault = f"{list(vector.shape)} is not one magnitude for each output of {list(update.shape)}"
            self._problems.append((magnitudes.origin, fault))
            return
        repeated = Repeated(update.shape, vector.dtype, (vector,), outputs)
        for part, read in self._add(row, repeated, f"magnitudes of {row.key}").items():
            rows, columns = shape = self._base.weights[part].shape
            block = (rows, 1) if axis else (1, columns)
            self._formulas[part] = Rescaled(
                Statistic("norm", self._formulas[part], shape, block, row.key), read
            )

    def _missing_copies(self) -> Iterator[Problem]:
        for key, row in self._rows.items():
            is_learned = key.endswith(("weight", "bias"))
            if is_learned and self._settings.always_copies(key) and self._replaced.isdisjoint(row.parts):
                yield key, "it is among modules_to_save, but the adapter lacks it"

    def _gaps(self) -> Iterator[str]:
        """As in a file that was cut short, or an adapter of a model with fewer layers."""
        kinds = {_NUMBERS.sub("", key) for key in self._updates}
        alike = (key for key in self._rows if key not in self._updates and _NUMBERS.sub("", key) in kinds)
        lacking = [
            key
            for key in alike
            if self._settings.targets_every_layer(key.removesuffix(".weight"))
            and not self._settings.copied_module(key)
        ]
        if lacking:
            yield f"the adapter's config targets {some(lacking)}, but it has no update for them"

    def _unclear_squares(self) -> Iterator[Problem]:
        """With Conv1D and linear layers among its targets, peft saves `fan_in_fan_out` of only the last."""
        plain = {key: each for key, each in self._updates.items() if not self._is_embedding(key)}
        by_kind: dict[object, set[bool]] = defaultdict(set)
        for key, update in plain.items():
            by_kind[self._kind(key), len(update.shape)].add(update.transposed)
        for key, update in plain.items():
            if update.shape[-1] == update.shape[-2] and len(by_kind[self._kind(key), len(update.shape)]) > 1:
                yield key, "it is square, and nothing tells whether its update must be transposed"

    def _kind(self, key: str) -> Kind | None:
        return self._skeleton.kinds.get(self._skeleton.own_name(key)) if self._skeleton else None

    def _is_embedding(self, key: str) -> bool:
        return "embedding A" in self._tensors.updates.get((key.removesuffix(".weight"), 0), {})

    def _unclear_ties(self) -> Iterator[Problem]:
        identity = self._mapped.identity
        if self._settings.ensure_weight_tying and len(keys := self._tied_updates()) > 1:
            yield keys[-1], "with ensure_weight_tying, peft's own merge would add this update twice"
        is_tied = (identity.description.config or {}).get("tie_word_embeddings")
        if is_tied and not (identity.model or identity.family) and "lm_head.weight" in self._rows:
            for key in (key for key in self._updates if self._is_embedding(key) or key == "lm_head.weight"):
                yield key, "it is tied, and no table tells to what. Leave out the head with --drop"

    def _tied_updates(self) -> list[str]:
        tied = {row.parts for row in self._rows.values() if row.tied}
        names = {key for tie in self._skeleton.ties for key in tie} if self._skeleton else set()
        return [
            key
            for key in self._updates
            if key in names or (key in self._rows and self._rows[key].parts in tied)
        ]

    def _tie_warnings(self) -> Iterator[str]:
        if keys := self._tied_updates():
            yield (
                f"the update of {some(keys)} changes the embedding and the head alike, as in peft, because "
                "they are tied. In training it changed only one of them"
            )

"""Whether a set of files holds exactly the source, as the key map arranges it."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from shardflow.errors import CorruptError, VerificationError
from shardflow.index.tensors import locate_all
from shardflow.mapping.keymap import KeyMap
from shardflow.runtime.windows import Window
from shardflow.runtime.workspace import Backend
from shardflow.schema.manifest import FileRecord, Findings
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.storage.folder import File, Folder
from shardflow.verifier.checkpoint import Checkpoint
from shardflow.verifier.comparison import Comparison
from shardflow.verifier.copies import check_chunk_copies, check_replicas_and_padding
from shardflow.verifier.evidence import Evidence
from shardflow.verifier.ledger import Ledger, Sums, add_sums
from shardflow.verifier.lookup import lookup_problems
from shardflow.verifier.outlines import Outline, OutlineFile
from shardflow.verifier.source_check import (
    check_inputs,
    checkpoints_of,
    differing_copies,
    refuse_faulty_source,
)
from shardflow.verifier.survey import Opener, OutputFile, survey
from shardflow.verifier.tally import Tally
from shardflow.verifier.window_check import Expectation, WindowsCheck, as_written
from shardflow.wording import Problem, either

_NOTABLE_SHARE = 0.01


class ReleaseCheck:
    """It surveys the files' headers, is shown every window once, and is then closed.

    Each step raises VerificationError for a fault of the output, and RequestError for one of the source."""

    def __init__(
        self,
        source: Source,
        keymap: KeyMap,
        folder: Folder,
        files: Opener | Mapping[str, Outline],
        records: Sequence[FileRecord],
    ) -> None:
        """Where the weights and their index do not exist yet, `files` has their outlines."""
        self._source, self._keymap, self._folder, self._records = source, keymap, folder, records
        self._outlines = files if isinstance(files, Mapping) else {}
        self._operands = checkpoints_of(keymap)
        self._original = self._operands[0]
        self._checksums = {
            file: crc for each in (source, *source.inputs) for file, crc in each.checksums.items()
        }
        form = keymap.target.form
        self._output = Checkpoint(keymap.target, [{}] * (1 if form.chunked else form.tp))
        opener = self._opener(files.__getitem__) if isinstance(files, Mapping) else files
        self.files = self._survey(opener)
        self._reject(lookup_problems(opener, records, self.files, self._operands, self._output))
        constants = {constant.key: constant for constant in keymap.target.constants}
        comparison = Comparison(self._operands, self._output, keymap.replicas, keymap.computation)
        self._expectation = Expectation(self.files, self._outlines, comparison, constants)
        self._wrong_source_constants: list[tuple[str, str]] = []
        self._differing_in_inputs: set[str] = set()
        self._sums_of_copies: Sums = {}
        """They are added last, so that they displace none of the longer stretches from a cluster."""
        self.evidence = Evidence()

    def check_source(self, memory: int, backend: Backend) -> None:
        """Its ranks' copies and its padding are small, so their faults can be found before anything is
        written. Copies of chunks can be most of a checkpoint, and are left to `close`."""
        locate_all(self._original.ranks[0].values())
        ledger = self._ledger(self._sums_of_copies)
        check_replicas_and_padding(self._original, ledger, self.evidence.tally, memory, backend)
        self._wrong_source_constants = self._original.wrong_constants()
        self._differing_in_inputs = check_inputs(
            self._source.url, self._keymap, self._operands, ledger, memory, backend
        )

    def refuse_faulty_source(self) -> None:
        refuse_faulty_source(
            self._source.url, self._keymap, self.evidence.tally, self._wrong_source_constants
        )

    def begin(self, windows: Sequence[Window]) -> WindowsCheck:
        return WindowsCheck(self._expectation, self._ledger(self.evidence.source), self.evidence, windows)

    def crcs(self) -> dict[str, int]:
        """Of the files that have been checked whole."""
        found = {name: self.evidence.of(name).crc(file.map.size) for name, file in self.files.items()}
        return {name: crc for name, crc in found.items() if crc is not None}

    def close(self, recipe: Recipe, backend: Backend, alive: Callable[[], None]) -> Findings:
        """Passes only if every byte of every file is accounted for."""
        tally = Tally()
        tally.absorb(self.evidence.tally)
        check_chunk_copies(self._original.ranks[0], tally, recipe.memory, backend, alive)
        self._refuse_corrupt_source(recipe.memory, alive)
        refuse_faulty_source(self._source.url, self._keymap, tally, self._wrong_source_constants)
        self._reject(list(self._value_problems(tally)))
        self._reject(list(self._framing_problems()))
        differing = differing_copies(self._keymap, tally) | self._differing_in_inputs
        return Findings(
            tensors=len(self._keymap.target.rows),
            bytes=tally.bytes,
            non_finite=dict(sorted(tally.non_finite.items())),
            differing_replicas=tuple(sorted(differing)),
            cast=recipe.dtype,
            formulas=self._keymap.computation.steps,
            has_products=bool(self._keymap.computation.with_products),
            quantisation_error=_quantisation_error(tally),
            averaged=bool(tally.unequal_replicas) and self._keymap.replicas == "mean",
            underflow=_notable_underflow(tally),
        )

    def _reject(self, problems: Sequence[Problem]) -> None:
        if problems:
            raise VerificationError(f"the output does not match {self._source.url}", problems)

    def _ledger(self, sums: Sums) -> Ledger:
        return Ledger([rank for each in self._operands for rank in each.ranks], self._checksums, sums)

    def _opener(self, outline_of: Callable[[str], Outline]) -> Opener:
        def opened(name: str) -> File:
            if name not in self._outlines:
                raise FileNotFoundError(name)
            return OutlineFile(self._folder, name, outline_of(name))

        return opened

    def _survey(self, opener: Opener) -> dict[str, OutputFile]:
        files, problems = survey(self._folder, opener, self._records, self._output)
        weights = (record.name for record in self._records if record.role == "weights")
        self._reject(problems or [f"{name} belongs to no rank" for name in weights if name not in files])
        return files

    def _refuse_corrupt_source(self, memory: int, alive: Callable[[], None]) -> None:
        source = self._source
        add_sums(self.evidence.source, self._sums_of_copies)
        buffer = memoryview(bytearray(min(memory // 4, 32 << 20 if source.files[0].remote else 4 << 20)))
        if problems := list(self._ledger(self.evidence.source).problems(buffer, alive)):
            edited = " If it was edited on purpose, remove its manifest." if self._checksums else ""
            advice = f"Restore it from a good copy.{edited}"
            changed = either([each.url for each in (source, *source.inputs)])
            raise CorruptError(f"{changed} has changed since it was saved", problems, advice)

    def _value_problems(self, tally: Tally) -> Iterator[Problem]:
        by_fault = {
            "differs from the source": tally.wrong_values,
            "has padding that is not zero": tally.nonzero_output_padding,
        }
        for fault, differences in by_fault.items():
            for (key, file), difference in sorted(differences.items()):
                yield key, f"{file} {fault} in {difference}"
        for key, file in sorted(tally.wrong_constants):
            yield key, f"is not {self._expectation.constants[key].meaning} in {file}"
        if tally.bytes != (total := sum(file.map.tensor_bytes for file in self.files.values())):
            yield f"compared {tally.bytes} bytes, but the files hold {total}"
        whole = self.crcs()
        yield from (f"{name} was not checked exactly once" for name in self.files if name not in whole)

    def _framing_problems(self) -> Iterator[Problem]:
        """Headers that turned out otherwise than their outlines are surveyed again, as they were written."""

        def written(name: str) -> Outline:
            outline = self._outlines[name]
            return (
                as_written(outline, self.files[name].map, self.evidence.of(name))
                if name in self.files
                else outline
            )

        has_changed = any(file.framing for file in self.evidence.files.values())
        for name, file in (self._survey(self._opener(written)) if has_changed else self.files).items():
            if not file.map.is_like(self.files[name].map):
                yield f"the headers of {name} are not those that were announced"
                continue
            sums = self.evidence.of(name).items
            for number, (item, recorded) in enumerate(zip(file.map.items, file.crcs, strict=False)):
                if item.has_crc and sums.value(number, item.stop - item.start) != recorded:
                    yield item.key, f"fails the CRC that {name} records for it"


def _notable_underflow(tally: Tally) -> dict[str, float]:
    shares = {key: lost / tally.nonzero[key] for key, lost in sorted(tally.underflowed.items()) if lost > 0}
    return {key: round(share, 4) for key, share in shares.items() if share >= _NOTABLE_SHARE}


def _quantisation_error(tally: Tally) -> dict[str, float]:
    errors = {
        key: round((tally.squared_error[key] / norm) ** 0.5, 5) if norm else 0.0
        for key, norm in tally.squared_norm.items()
    }
    return dict(sorted(errors.items(), key=lambda item: (-item[1], item[0])))

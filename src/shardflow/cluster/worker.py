"""A worker's side. It plans for itself from the source's headers, so that only sums and receipts travel."""

import contextlib
import functools
import glob
import hashlib
import socket
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from shardflow.cluster.pool import RunSpec
from shardflow.errors import (
    RequestError,
    ShardflowError,
    StorageError,
    is_transient,
    storage_errors,
)
from shardflow.pipeline import stages
from shardflow.pipeline.checking import announce
from shardflow.pipeline.job import Job, Planned
from shardflow.pipeline.preflight import plan_release
from shardflow.planning.plan import Plan
from shardflow.runtime.backends import choose_backend
from shardflow.storage.checksum import Crc, CrcTable, add_ranges
from shardflow.storage.folder import Confirmation, WritableFolder
from shardflow.verifier.evidence import Evidence
from shardflow.writer.executor import Engine, Output, groups, write_windows

TOKEN = ".cluster"
"""A file in the staging folder, by which a worker knows that it sees the same one."""
_UNSHARED = "Every worker must reach the source and the destination under the same URLs, with credentials."
_READ_BACK = 128 << 20


@dataclass(frozen=True)
class WrittenPart:
    """What one work item did to one file."""

    payload_crcs: CrcTable
    receipts: dict[int, str]
    confirmed: Confirmation | None


@dataclass(frozen=True)
class WrittenWindows:
    parts: list[WrittenPart]
    held: list[int]
    """The windows that need others' sums first."""
    evidence: Evidence
    device: str
    """Its kind."""


@functools.cache
def build() -> str:
    """The version, and a digest of the code: a worker with other tables would verify its own mistakes."""
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    # In a checkout some packages are links, which `rglob` would not enter.
    for path in sorted(
        each for kind in ("py", "yaml") for each in glob.glob(f"**/*.{kind}", root_dir=root, recursive=True)
    ):
        digest.update((root / path).read_bytes())
    return f"{version('shardflow')} (code {digest.hexdigest()[:12]})"


def headers(plan: Plan) -> str:
    distinct = {file.blueprint: file.tensors for file in plan.weights}.values()
    tensors = [(key, tensor.dtype.name, tensor.shape) for file in distinct for key, tensor in file.items()]
    return hashlib.sha256(repr(tensors).encode()).hexdigest()


class _RunState:
    """A worker's state for one run."""

    def __init__(self, spec: RunSpec) -> None:
        self.job, self.spec = Job(spec.recipe), spec
        self.job.aliases |= spec.aliases
        if build() != spec.build:
            raise RequestError(f"{_host()} has shardflow {build()}, but this machine has {spec.build}")
        with contextlib.ExitStack() as attempt:
            attempt.push(self.job)
            with _sharing():
                self.planned, self.staging = self._plan()
            self.check = announce(self.planned)
            attempt.pop_all()

    def _plan(self) -> tuple[Planned, WritableFolder]:
        source = stages.fetch(self.job)
        mapped = stages.remap(self.job, source)
        with self.job.stage("shard"):
            planned = plan_release(self.job, source, mapped)
        if planned.fingerprint != self.spec.fingerprint:
            raise RequestError(
                f"it finds other files at {source.url}: they have changed, or the store tells no versions"
            )
        if headers(planned.plan) != self.spec.headers:
            raise RequestError(
                "it plans other keys or dtypes: give it this machine's version of transformers"
            )
        folder = planned.elsewhere or planned.dest
        if TOKEN not in folder.child(self.spec.staging).files():
            raise RequestError(f"it does not see what this machine writes to {folder.url}")
        return planned, folder.staging(self.spec.staging, self.spec.uploads)


def _host() -> str:
    return f"the worker on {socket.gethostname()}"


@contextlib.contextmanager
def _sharing() -> Iterator[None]:
    try:
        with storage_errors():
            yield
    except ShardflowError as error:
        problems = [error.headline, *error.problems]
        if is_transient(error):
            raise StorageError(f"{_host()} cannot reach this run's storage", problems) from None
        raise RequestError(f"{_host()} does not share this run's storage", problems, _UNSHARED) from None


_states: dict[str, _RunState] = {}


def _state(spec: RunSpec) -> _RunState:
    if spec.staging not in _states:
        while _states:
            _states.popitem()[1].job.close()
        _states[spec.staging] = _RunState(spec)
    return _states[spec.staging]


def join(spec: RunSpec) -> None:
    staging = _state(spec).staging
    with _sharing():
        staging.put(f"{TOKEN}-{uuid.uuid4().hex}", b"")


def write(
    spec: RunSpec,
    group: int,
    tickets: Sequence[str],
    starts: Sequence[int],
    known: Sequence[Mapping[str, int]] | None,
    device: str,
) -> WrittenWindows:
    """Writes and checks some windows of a group of files."""
    state, budget = _state(spec), spec.budget
    backend = choose_backend(device, state.planned.target.keymap.computes)
    with storage_errors(), contextlib.ExitStack() as cleanup:
        outputs = []
        for number, file in enumerate(groups(state.planned.plan.weights, budget)[group]):
            writer = state.staging.join(file.name, file.blueprint.size, budget.window, tickets[number])
            cleanup.callback(writer.abandon)
            outputs.append(Output(file, writer, known[number] if known else None))
        state.check.evidence = Evidence()
        held = write_windows(outputs, starts, Engine(budget, backend, state.check.begin), lambda done: None)
        parts = [WrittenPart(each.crcs, each.writer.leave(), each.writer.confirmed) for each in outputs]
    return WrittenWindows(parts, held, state.check.evidence, backend.name.partition(":")[0])


def read_back(spec: RunSpec, name: str, start: int, stop: int, device: str) -> Crc:
    """A stretch of a staged file."""
    staging = _state(spec).staging
    # On NFS, a file that is left open would keep the staging folder from being removed.
    with storage_errors(), contextlib.closing(staging):
        file = staging.open(name)
        buffer = memoryview(bytearray(min(stop - start, spec.recipe.memory // 2, _READ_BACK)))
        add_ranges(crc := Crc(file.size), file, [(start, min(stop, file.size))], buffer)
    return crc

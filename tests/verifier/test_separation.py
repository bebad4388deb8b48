"""Which code outside itself the verifier calls. import-linter cannot see a method of an object that it is
handed, such as a stored tensor's `view`, so the calls are recorded as they happen."""

import contextlib
import sys
import threading

import shardflow
from tests.verifier.faults import REQUESTS, SOURCES
from tests.verifier.formula_faults import FORMULA_REQUESTS

SHARED_MODULES = (
    # The container readers, and bytes by file and offset with their CRCs.
    "formats.dcp_reader",
    "storage.",
    "schema.checksums",
    # Threads, buffers and devices, whose own calls are held to the same list.
    "runtime.",
    # Words.
    "progress",
    "wording",
    "errors",
)
SHARED_FUNCTIONS = {
    # What the readers have found.
    "formats:read_index",
    "index.tensors:locate_all",
    "index.tensors:stored_parts",
    "index.tensors:on_disk",
    "index.chunks:Chunked.chunks",
    "index.entries:Value.plain",
    "source.fetched:Source.all_files",
    "source.fetched:Source.inputs",
    # The tables and the key map, as data.
    "mapping.formulas:reads_of",
    "mapping.formulas:Statistic.grid",
    "mapping.keymap:Arrangement.folder",
    "mapping.keymap:KeyMap.operands",
    "layouts.names:Naming.match",
    "layouts.table:Row.parts",
    "layouts.table:Row.key_in_file",
    "mapping.keymap:KeyMap.computes",
    "mapping.keymap:Weight.shape",
}
"""A new entry needs a test against an outside oracle, and a line in docs/architecture.md."""
SHARING = ("shardflow.verifier", "shardflow.runtime")
WRITERS_WORK = [
    ("shardflow.runtime.workers", ["writer"]),
    ("shardflow.runtime.workers", ["pipeline"]),
    ("shardflow.runtime.workspace", ["writer"]),
    ("shardflow.runtime.memo", ["writer"]),
]
"""The runtime also runs what the writer hands it, and reports its progress."""


@contextlib.contextmanager
def recording_calls(calls):
    def record(frame, event, argument):
        if event != "call" or frame.f_back is None or frame.f_code.co_filename.startswith("<"):
            return
        callee, caller = (each.f_globals.get("__name__", "") for each in (frame, frame.f_back))
        is_writers_work = (caller, callee.split(".")[1:2]) in WRITERS_WORK
        if callee.startswith("shardflow.") and caller.startswith(SHARING) and not is_writers_work:
            calls.add(f"{callee.removeprefix('shardflow.')}:{frame.f_code.co_qualname}")

    threading.setprofile(record)
    sys.setprofile(record)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def test_the_verifier_calls_only_what_it_may_share(tmp_path):
    calls = set()
    for number, (name, options) in enumerate(REQUESTS.values()):
        if name == "too large":
            continue
        folder = tmp_path / str(number)
        source = SOURCES[name](folder)
        with recording_calls(calls):
            release = shardflow.convert(source, f"{folder}-out", **options).dest
            shardflow.verify(release, against=source)
    for name in ("gptq desc_act", "stacked scalars", "average", "dora", "to blocks"):
        fields = FORMULA_REQUESTS[name](tmp_path / name)
        with recording_calls(calls):
            shardflow.verify(
                shardflow.convert(dest=tmp_path / f"{name} out", **fields).dest, against=fields["source"]
            )
    assert "verifier.reading:_pack" in calls, "the workers' calls were not recorded"
    assert {call for call in calls if not call.startswith(("verifier.", *SHARED_MODULES))} == SHARED_FUNCTIONS

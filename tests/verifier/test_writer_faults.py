"""No fault in the writer's code is published, also where it reaches every user of that code."""

import functools
import pkgutil
import zlib

import pytest
import torch

import shardflow
from shardflow import formats, planning, writer
from shardflow.index import boxes, chunks
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job
from shardflow.pipeline.preflight import plan_release
from shardflow.runtime.backends import choose_backend
from shardflow.writer import evaluation
from shardflow.writer.executor import Engine, write_files
from tests.checkpoints import read
from tests.verifier.faults import FAULTS, REQUESTS, SOURCES, WITHOUT_FAULTS
from tests.verifier.formula_faults import FORMULA_FAULTS, FORMULA_REQUESTS
from tests.verifier.mutation import mutated

EACH_FAULT = [
    pytest.param(module, fault, id=f"{module}: {fault.name}")
    for module, faults in (*FAULTS.items(), *FORMULA_FAULTS.items())
    for fault in faults
]


class Blind:
    """A check that passes every window, to show what the writer alone would publish."""

    def __init__(self, windows):
        self.windows = windows

    def check_values(self, *arguments):
        pass

    def seal(self):
        return [zlib.crc32(window.data) for window in self.windows]


def written_unchecked(fields, folder):
    with Job(shardflow.Recipe(dest=folder, **fields)) as job:
        source = stages.fetch(job)
        planned = plan_release(job, source, stages.remap(job, source))
        engine = Engine(planned.budget, choose_backend("cpu", planned.target.keymap.computes), Blind)
        write_files(planned.plan.weights, planned.dest, engine, lambda done: None)
    weights = {file.name: (folder / file.name).read_bytes() for file in planned.plan.weights}
    return weights | {file.name: file.data for file in planned.plan.small}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """For a request: its recipe's fields, and the files that sound code writes for it, if it writes any."""

    @functools.cache
    def source(name):
        return SOURCES[name](tmp_path_factory.mktemp("source"))

    @functools.cache
    def prepare(request):
        if request in FORMULA_REQUESTS:
            fields = FORMULA_REQUESTS[request](tmp_path_factory.mktemp("inputs"))
        else:
            name, options = REQUESTS[request]
            fields = {"source": source(name), **options}
        folder = tmp_path_factory.mktemp("right")
        if request == "cast that overflows":
            with pytest.raises(shardflow.RequestError, match="would overflow"):
                shardflow.convert(dest=folder, **fields)
            return fields, {}
        right = written_unchecked(fields, folder / "unchecked")
        shardflow.convert(dest=folder / "checked", **fields)
        assert right == {name: (folder / "checked" / name).read_bytes() for name in right}
        return fields, right

    return prepare


@pytest.mark.parametrize(("module", "fault"), EACH_FAULT)
def test_a_fault_changes_the_output_and_is_not_published(prepared, tmp_path, out, module, fault):
    fields, right = prepared(fault.request)
    with mutated(f"shardflow.{module}", fault.old, fault.new):
        has_effect = written_unchecked(fields, tmp_path / "unchecked") != right
        assert has_effect, "the fault changes no byte of this request's output"
        with pytest.raises(shardflow.VerificationError):
            shardflow.convert(dest=out, **fields)
    assert not out.exists()


def test_every_value_that_a_wrong_row_pitch_moves_is_reported(prepared, tmp_path, out):
    fields, _ = prepared("column view")
    (fault,) = (fault for fault in FAULTS["writer.reading"] if fault.name == "wrong row pitch")
    with mutated("shardflow.writer.reading", fault.old, fault.new):
        written_unchecked(fields, tmp_path)
        assert torch.count_nonzero(read(tmp_path / "m.pt")["w"] != read(fields["source"])["w"]) == 2016
        with pytest.raises(shardflow.VerificationError, match=r"in 2,?016 elements, first at \[1, 0\]"):
            shardflow.convert(dest=out, **fields)


@pytest.mark.parametrize(
    ("request_", "error", "words"),
    [
        ("copy", ValueError, "read-only"),
        ("cast", shardflow.VerificationError, "changed its copy of the source"),
    ],
)
def test_the_writer_cannot_bend_the_source_to_fit(prepared, out, request_, error, words):
    """The verifier compares with the very blocks that the writer has read."""
    fields, _ = prepared(request_)
    honest = "        for fill, own in zip(fills, leaves, strict=True):"
    with (
        mutated(evaluation.__name__, honest, f"        raw.memory[:4] = 0\n{honest}"),
        pytest.raises(error, match=words),
    ):
        shardflow.convert(dest=out, **fields)
    assert not out.exists()


def test_every_module_of_the_writer_has_a_fault_or_a_reason():
    def modules(package):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        return {module.name.removeprefix("shardflow.") for module in found}

    format_writers = {name for name in modules(formats) if name.endswith("_writer")}
    unaccounted = (modules(writer) | modules(planning) | format_writers) - {
        *FAULTS,
        *FORMULA_FAULTS,
        *WITHOUT_FAULTS,
    }
    assert not unaccounted, "add a fault for each to faults.py, or say there why it can have none"
    assert set(WITHOUT_FAULTS) <= (modules(writer) | modules(planning) | modules(formats)) - set(FAULTS)
    assert all(FAULTS.values())


def test_a_mutation_reaches_those_who_imported_the_function_and_is_undone():
    box, outer = ((3, 5),), ((2, 9),)
    with mutated(boxes.__name__, "slice(*side)", "side"):
        assert chunks.slices_in(box, outer) == ((1, 3),)
    assert chunks.slices_in(box, outer) == (slice(1, 3),)


def test_a_mutation_that_no_longer_matches_says_so():
    with (
        pytest.raises(LookupError, match="has 'no such code' 0 times"),
        mutated(boxes.__name__, "no such code", ""),
    ):
        pass

"""The CUDA path as far as it can be run on a CPU: on fake CUDA tensors, and with the CPU as its device."""

import contextlib
import shutil
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardflow
from shardflow.operations.comparing.tensors import PairMeasurer
from shardflow.pipeline import stages
from shardflow.pipeline.checking import announce
from shardflow.pipeline.job import Job
from shardflow.pipeline.preflight import plan_release
from shardflow.planning.planner import rank_tensors
from shardflow.runtime import backends
from shardflow.runtime.budget import Reads, Share
from shardflow.runtime.on_torch import CudaWorkspace, TorchBackend
from shardflow.runtime.workspace import host_bytes
from shardflow.storage.local import LocalFolder
from shardflow.writer.executor import Engine, write_files
from shardflow.writer.loading import load_tensors
from shardflow.writer.reading import read_blocks
from tests.checkpoints import flip_bit, save, save_llama
from tests.verifier.formula_faults import FORMULA_REQUESTS

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


class Stream:
    """Stands in for a worker's stream. The class knows the current one, and counts the waits."""

    current = None
    waits = 0

    def __init__(self, device):
        pass

    def synchronize(self):
        Stream.waits += 1

    @staticmethod
    @contextlib.contextmanager
    def entered(stream):
        Stream.current = stream
        yield
        Stream.current = None


@pytest.fixture
def streams(monkeypatch):
    """Also unpinned memory, which starts as ones: as an answer from a device, all checks held."""

    def unpinned(self, size):
        (memory := host_bytes(size)).fill(1)
        return memory

    monkeypatch.setattr(CudaWorkspace, "buffer", unpinned)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", Stream.entered)
    monkeypatch.setattr(Stream, "waits", 0)


class Rules(TorchDispatchMode):
    """torch's rules for streams: work on a stream of one's own, and transfers that do not block."""

    def __init__(self):
        super().__init__()
        self.kernels = self.transfers = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords := keywords or {}))
        devices = {t.device for t in tree_leaves((arguments, result)) if isinstance(t, torch.Tensor)}
        if (
            CUDA in devices
            and not function.is_view
            and function.namespace == "aten"
            and "empty" not in str(function)
        ):
            assert Stream.current is not None, f"{function} runs on the default stream"
            self.kernels += 1
            if CPU in devices:
                assert keywords.get("non_blocking") or arguments[-1] is True, f"{function} blocks"
                self.transfers += 1
        return result


class Unguarded(TorchFunctionMode):
    """These methods select their tensor's device, which a build without CUDA cannot do."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        aten, name, keywords = torch.ops.aten, function.__name__, keywords or {}
        if name == "__getitem__" and torch.is_tensor(arguments[1]):
            return aten.index(arguments[0], [arguments[1]])
        if name in ("__getitem__", "__setitem__"):
            view, index = arguments[0], arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            for axis, at in reversed(list(enumerate(index))):
                view = (
                    view.select(axis, at)
                    if isinstance(at, int)
                    else aten.slice(view, axis, at.start, at.stop, at.step or 1)
                )
            return view if name == "__getitem__" else aten.copy_(view, arguments[2])
        return {"copy_": aten.copy_, "__invert__": aten.bitwise_not}.get(name, function)(
            *arguments, **keywords
        )


@pytest.fixture
def fake_cuda(monkeypatch, streams):
    """A fake tensor raises where devices are mixed, and where the host asks for a value."""

    def in_this_thread(workers, units, make_worker, report, backend):
        report(sum(map(make_worker(None), units)))

    def from_numpy(host):
        return torch.empty(host.shape, dtype=getattr(torch, host.dtype.name))

    for module in ("writer.executor", "writer.loading", "verifier.blocks"):
        monkeypatch.setattr(f"shardflow.{module}.run_workers", in_this_thread)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)

    @contextlib.contextmanager
    def faking():
        with FakeTensorMode(allow_non_fake_inputs=True), Rules() as rules, Unguarded():
            monkeypatch.setattr(torch, "from_numpy", from_numpy)
            yield rules

    return faking


@pytest.fixture
def planned(tmp_path, out, request):
    """The plan for a release of two ranks."""
    ranks = shardflow.convert(
        save_llama(tmp_path / "llama", tie_word_embeddings=True, vocab_size=12), tmp_path / "ranks", tp=2
    ).dest
    recipe = shardflow.Recipe(
        source=ranks, dest=out, tp=2, dtype="bfloat16", replicas="mean", layout=request.param
    )
    with Job(recipe) as job:
        source = stages.fetch(job)
        yield plan_release(job, source, stages.remap(job, source))


@pytest.mark.parametrize("planned", ["vllm", "meta", "megatron"], indirect=True)
def test_all_work_is_on_the_device_with_no_wait_for_each_tensor(planned, fake_cuda, tmp_path):
    keymap, check = planned.target.keymap, announce(planned)
    engine = Engine(planned.budget, TorchBackend(CUDA), check.begin)
    with fake_cuda() as rules:
        write_files(planned.plan.weights, LocalFolder(str(tmp_path / "fake")), engine, lambda done: None)
        kernels, waits = rules.kernels, Stream.waits
        loadable = replace(keymap, target=replace(keymap.target, constants=()))
        loaded = load_tensors(rank_tensors(loadable, 1), CUDA, 1 << 26, Reads())
    assert kernels > len(keymap.target.weights) > 7 >= Stream.waits > waits > 0
    assert check.evidence.tally.bytes == sum(file.tensor_bytes for file in planned.plan.weights)
    assert {tensor.device for tensor in loaded.values()} == {CUDA}


@pytest.mark.parametrize("planned", ["hf"], indirect=True)
def test_only_what_is_read_is_pinned(planned, fake_cuda):
    stored = next(iter(planned.target.keymap.ranks[0].values()))
    with fake_cuda():
        worker = CudaWorkspace(Share(1, 1 << 26, 64), CUDA)
        arenas = []
        for _ in range(2):
            with worker.step():
                read_blocks(
                    worker, [(stored, [(stored.file, stored.offset + n * stored.nbytes) for n in range(3)])]
                )
            arenas.append(worker._arena)
    assert arenas[0] is arenas[1]
    assert 3 * stored.nbytes <= len(arenas[0]) < 7 * stored.nbytes


def test_comparing_equal_checkpoints_takes_no_wait_for_each_tensor(llama, tmp_path, fake_cuda, monkeypatch):
    def faked(measurer, reads, memory, backend, report, real=PairMeasurer.run):
        with fake_cuda():
            return real(measurer, reads, memory, TorchBackend(CUDA), report)

    monkeypatch.setattr(PairMeasurer, "run", faked)
    assert shardflow.compare(llama, save_llama(tmp_path / "same")).equal
    assert 0 < Stream.waits <= 3


@pytest.fixture
def deferring(monkeypatch, streams):
    """Makes the CPU work as a GPU would: on copies of the host's buffers, and with deferred checks."""

    def defer():
        monkeypatch.setattr(TorchBackend, "workspace", lambda self, share: CudaWorkspace(share, CPU))
        monkeypatch.setattr(backends, "Backend", lambda: TorchBackend(CPU))

    return defer


@pytest.mark.parametrize("layout", ["hf", "vllm", "meta", "megatron"])
def test_the_source_is_uploaded_once_and_the_release_is_the_same(
    tmp_path, out, deferring, monkeypatch, layout
):
    source, uploads = save_llama(tmp_path / "llama", hidden_size=128, vocab_size=12), []
    on_numpy = shardflow.convert(source, tmp_path / "host", tp=2, layout=layout)
    deferring()
    honest = CudaWorkspace.upload
    monkeypatch.setattr(
        CudaWorkspace, "upload", lambda self, host: uploads.append(host.nbytes) or honest(self, host)
    )
    result = shardflow.convert(source, out, tp=2, layout=layout)
    assert (result.files, result.verification) == (on_numpy.files, on_numpy.verification)
    # The output goes up once too: it is the host's copy of it that is compared, and then stored.
    written = sum(file.size for file in result.files if file.role == "weights")
    assert 0.99 < (sum(uploads) - written) / (source / "model.safetensors").stat().st_size < 1.01


def test_deferred_checks_give_the_same_bytes_and_counts(tmp_path, out, deferring):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.float16).view(256, 256)
    source = save({"w": every, "ones": torch.ones(4, 4)}, tmp_path / "m.pt")
    options = {"tp": 2, "split": "*:1", "dtype": "bfloat16", "memory": "256KiB"}
    at_once = shardflow.convert(source, out, **options)
    shutil.rmtree(out)
    deferring()
    deferred = shardflow.convert(source, out, **options)
    assert (deferred.files, deferred.verification) == (at_once.files, at_once.verification)
    assert deferred.verification.non_finite == {"w": 2048}


def test_underflow_is_counted_once_though_a_deferred_check_fails(tmp_path, out, deferring):
    deferring()
    source = save({"w": torch.tensor([1e-9, 1.0, 0.0, -1.0, torch.inf])}, tmp_path / "m.pt")
    found = shardflow.convert(source, out, dtype="float16").verification
    assert (found.underflow, found.non_finite) == ({"w": 0.25}, {"w": 1})


def test_deferred_checks_find_an_overflow_and_a_flipped_bit(tmp_path, llama, out, deferring):
    deferring()
    with pytest.raises(shardflow.RequestError, match="would overflow float16"):
        shardflow.convert(save({"w": torch.tensor([1.0, 1e6])}, tmp_path / "m.pt"), out, dtype="float16")
    shardflow.convert(llama, out, tp=2)
    flip_bit(out / "model-tp-1-of-2.safetensors", 10_000)
    with pytest.raises(shardflow.VerificationError, match="differs from the source in 1 element"):
        shardflow.verify(out, against=llama)
    (out / "model.shardflow.json").unlink()
    assert not shardflow.compare(out, llama).equal


@pytest.mark.parametrize(
    "name", ["gptq desc_act", "modelopt", "average", "dora in small windows", "to blocks"]
)
def test_formulas_with_deferred_checks(tmp_path, out, deferring, name):
    fields = FORMULA_REQUESTS[name](tmp_path / "inputs")
    usual = shardflow.convert(dest=tmp_path / "usual", **fields)
    deferring()
    result = shardflow.convert(dest=out, **fields)
    assert (result.files, result.verification) == (usual.files, usual.verification)

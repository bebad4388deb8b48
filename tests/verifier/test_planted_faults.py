"""The verifier can fail. Each fault is planted once in the plan and once in the files."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch

import shardflow
from shardflow.index.dtypes import DTYPES
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job
from shardflow.planning import lazy
from shardflow.verifier.checkpoint import Checkpoint
from tests.checkpoints import flip_bit, offset_of, read, save
from tests.verifier.faulty_plans import plant_in_ranks

NORM, HEAD = "model.norm.weight", "lm_head.weight"
Q, OUT = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "qo")


def flipped_in_plan(ranks):
    stored = ranks[1][Q].stored
    ranks[1][Q] = dataclasses.replace(
        ranks[1][Q], stored=dataclasses.replace(stored, offset=stored.offset + 4)
    )


def swapped_in_plan(ranks):
    ranks.reverse()


def wrong_axis_in_plan(ranks):
    """With the right shape, so that only the values can tell."""
    shape_in_plan(ranks)
    for rank in ranks:
        rank[OUT] = lazy.transpose(rank[OUT])


def shape_in_plan(ranks):
    whole = lazy.Slice(ranks[0][OUT].stored, ((0, 32), (0, 32)))
    for number, rank in enumerate(ranks):
        rank[OUT] = lazy.narrow(whole, 0, 16 * number, 16 * number + 16)


def missing_in_plan(ranks):
    for rank in ranks:
        del rank[Q]


def extra_in_plan(ranks):
    for rank in ranks:
        rank["stowaway"] = rank[NORM]


def dtype_in_plan(ranks):
    for rank in ranks:
        rank[Q] = lazy.Cast(rank[Q], Q, rank[Q].shape, DTYPES["float16"])


def unequal_replica_in_plan(ranks):
    ranks[1][NORM] = ranks[1]["model.layers.0.input_layernorm.weight"]


def nonzero_padding_in_plan(ranks):
    rows = ranks[1][HEAD].parts[0]
    ranks[1][HEAD] = lazy.concat([rows, lazy.narrow(rows, 0, 0, 1)], 0)


def edit(path, change):
    state = {key: tensor.clone() for key, tensor in read(path).items()}
    change(state)
    save(state, path)


def flipped_in_files(files):
    flip_bit(files[1], offset_of(files[1], read(files[1])[Q]) + 4 * 35)


def swapped_in_files(files):
    contents = [path.read_bytes() for path in files]
    for path, content in zip(files, reversed(contents), strict=True):
        path.write_bytes(content)


def wrong_axis_in_files(files):
    """With the right shape, so that only the values can tell."""
    whole = torch.cat([read(path)[OUT] for path in files], 1)
    for path, rows in zip(files, whole.chunk(2, 0), strict=True):
        edit(path, lambda state, rows=rows: state.update({OUT: rows.reshape(32, 16).clone()}))


def shape_in_files(files):
    edit(files[1], lambda state: state.update({OUT: state[OUT].view(16, 32)}))


def missing_in_files(files):
    edit(files[1], lambda state: state.pop(Q))


def extra_in_files(files):
    edit(files[1], lambda state: state.update(stowaway=torch.ones(1)))


def dtype_in_files(files):
    edit(files[1], lambda state: state.update({Q: state[Q].view(torch.int32)}))


def unequal_replica_in_files(files):
    edit(files[1], lambda state: state[NORM][5].add_(1e-3))


def nonzero_padding_in_files(files):
    edit(files[1], lambda state: state[HEAD][5, 7].fill_(-0.0))


FAULTS = [
    (flipped_in_plan, flipped_in_files, Q, "differs from the source"),
    (swapped_in_plan, swapped_in_files, HEAD, "differs from the source"),
    (wrong_axis_in_plan, wrong_axis_in_files, OUT, "differs from the source"),
    (shape_in_plan, shape_in_files, OUT, "expected float32 [32, 16]"),
    (missing_in_plan, missing_in_files, Q, "missing from"),
    (extra_in_plan, extra_in_files, "stowaway", "should not be in"),
    (dtype_in_plan, dtype_in_files, Q, "expected float32"),
    (unequal_replica_in_plan, unequal_replica_in_files, NORM, "differs from the source"),
    (nonzero_padding_in_plan, nonzero_padding_in_files, HEAD, "has padding that is not zero"),
]
each_fault = pytest.mark.parametrize(
    ("in_plan", "in_files", "key", "words"),
    FAULTS,
    ids=[fault[0].__name__.partition("_in_")[0] for fault in FAULTS],
)
each_format = pytest.mark.parametrize("container", ["torch", "safetensors"])


def assert_named(error, key, words):
    assert error.exit_code == 1
    assert any(p.startswith(f"{key}: ") and "model-tp-1-of-2." in p and words in p for p in error.problems), (
        error
    )


def convert_with_tampering(source, out, tamper, **options):
    with Job(shardflow.Recipe(source=source, dest=out, tp=2, **options)) as job:
        found = stages.fetch(job)
        staged = stages.shard(job, found, stages.remap(job, found))
        assert not [name for name in os.listdir(out) if not name.startswith(".")]
        tamper(sorted(Path(staged.written.folder.url).glob("model-tp-*")))
        stages.publish(job, stages.verify(job, staged))


@each_fault
@each_format
def test_a_fault_in_the_plan(llama, out, monkeypatch, container, in_plan, in_files, key, words):
    plant_in_ranks(monkeypatch, in_plan)
    with pytest.raises(shardflow.VerificationError) as caught:
        shardflow.convert(llama, out, tp=2, format=container)
    assert_named(caught.value, key, words)
    assert not out.exists()


@each_fault
@each_format
def test_a_fault_in_the_files(llama, tmp_path, out, container, in_plan, in_files, key, words):
    with pytest.raises(shardflow.VerificationError, match=r"model-tp-1-of-2\.\w+: expected"):
        convert_with_tampering(llama, out, in_files, format=container)
    assert not out.exists()

    shardflow.convert(llama, out, tp=2, format=container)
    in_files(sorted(out.glob("model-tp-*")))
    with pytest.raises(shardflow.VerificationError) as caught:
        shardflow.verify(out, against=llama)
    assert_named(caught.value, key, words)


@pytest.mark.parametrize("memory", ["4KiB", "64MiB"], ids=["alone", "in a batch"])
def test_a_flipped_bit_is_located(llama, out, memory):
    shardflow.convert(llama, out, tp=2)
    flipped_in_files(sorted(out.glob("model-tp-*")))
    with pytest.raises(shardflow.VerificationError) as caught:
        shardflow.verify(out, against=llama, memory=memory)
    expected = f"{Q}: model-tp-1-of-2.safetensors differs from the source in 1 element, first at [17, 3]"
    assert caught.value.problems == [expected]


def test_a_changed_sidecar(llama, out):
    with pytest.raises(shardflow.VerificationError, match=r"config\.json: expected checksum"):
        convert_with_tampering(llama, out, lambda files: flip_bit(files[0].parent / "config.json", 9))
    assert not out.exists()


@each_format
def test_no_byte_of_a_file_goes_unchecked(tmp_path, out, container):
    """Headers, alignment and the zip's own CRCs included."""
    source = save({"a": torch.arange(6.0), "b": torch.ones(2, dtype=torch.int8)}, tmp_path / "m.pt")
    (file,) = shardflow.convert(source, out, format=container).files
    for offset in range(file.size):
        flip_bit(out / file.name, offset)
        with pytest.raises(shardflow.VerificationError):
            shardflow.verify(out, against=source, memory="4KiB")
        flip_bit(out / file.name, offset)
    assert shardflow.verify(out, against=source).comparison.bytes == 26


def test_a_wrong_rotary_order(cosmos, out, monkeypatch):
    monkeypatch.setattr("shardflow.planning.rotary_order._reordered", lambda block, order, pattern: block)
    with pytest.raises(shardflow.VerificationError, match=r"query_weight: model\.pt differs from the source"):
        shardflow.convert(cosmos, out, layout="cosmos-te", layout_option="rope=v1")


def test_a_sources_constants_are_read_once(llama, tmp_path, out, monkeypatch):
    source = shardflow.convert(llama, tmp_path / "vllm", layout="vllm", tp=2).dest
    layouts, honest = [], Checkpoint.wrong_constants

    def counting(checkpoint):
        layouts.append(checkpoint.arrangement.layout.name)
        return honest(checkpoint)

    monkeypatch.setattr(Checkpoint, "wrong_constants", counting)
    shardflow.convert(source, out, layout="hf")
    assert layouts.count("vllm") == 1
    shardflow.verify(out, against=source)
    assert layouts.count("vllm") == 2

"""Checkpoints that DeepSpeed saved on three ranks, read without it."""

import contextlib
import json
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from shardflow.formats import read_index
from shardflow.index.chunks import Chunked, coverage_fault
from shardflow.index.entries import unfolded
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.request import sweep_request
from shardflow.source.zero_partitions import parameter_states, partition
from shardflow.source.zero_states import model_state
from shardflow.storage.locate import locate_folder
from tests.checkpoints import assert_same, flip_bit, read, save
from tests.oracles import zero

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STEP, MARKER = "global_step2", "model.marker"


@pytest.fixture
def runs(tmp_path):
    return zero.unpack(tmp_path / "runs")


def optimizer_file(run, rank):
    (file,) = (run / STEP).glob(f"*zero_pp_rank_{rank}_*optim_states.pt")
    return file


@pytest.mark.parametrize("named", ["", "latest", STEP, f"{STEP}/"])
@pytest.mark.parametrize("name", zero.ARCHIVED)
def test_the_weights_are_the_masters(runs, name, named):
    zero.assert_as_held(f"{runs / name}/{named}", runs / name)


@pytest.mark.parametrize("named", ["latest_universal", f"{STEP}_universal"])
@pytest.mark.parametrize("name", ["stage2", "stage3"])
def test_a_universal_checkpoint(runs, name, named):
    shutil.rmtree(runs / name / STEP)
    zero.assert_as_held(runs / name / named, runs / name)


@pytest.mark.parametrize("memory", ["512MiB", "8KiB"])
@pytest.mark.parametrize("name", zero.ARCHIVED)
def test_transformers_loads_the_release(runs, out, name, memory):
    result = shardflow.convert(runs / name / STEP, out, layout="hf", drop=MARKER, memory=memory)
    assert result.config_check.verdict == "fits"
    assert any("cannot resume training" in warning for warning in result.warnings)
    assert sorted(path.name for path in out.iterdir()) == [
        "config.json",
        "model.safetensors",
        "model.shardflow.json",
    ]
    expected = {key: each.float() for key, each in zero.held(runs / name)["model"].items() if key != MARKER}
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert shardflow.convert(runs / name, out, layout="hf", drop=MARKER).status == "already-published"
    shardflow.verify(out, against=runs / name)


def test_in_a_bucket(runs, bucket):
    for path in filter(lambda path: path.is_file(), (runs / "stage3").rglob("*")):
        bucket.put(f"run/{path.relative_to(runs / 'stage3')}", path.read_bytes())
    for named in ("run", f"run/{STEP}", f"run/{STEP}_universal"):
        zero.assert_as_held(bucket.url(named), runs / "stage3", source_option=bucket.options)


def test_as_lightning_nests_it(runs):
    folder = runs / "epoch=0-step=2.ckpt"
    shutil.copytree(runs / "stage3" / STEP, folder / "checkpoint")
    (folder / "latest").write_text("checkpoint")
    zero.assert_as_held(folder, runs / "stage3")


def test_as_trainer_nests_it(runs):
    """Its own weights come first, where it has saved any."""
    for name in ("scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        save({"state": torch.ones(2)}, runs / "stage3" / name)
    zero.assert_as_held(runs / "stage3", runs / "stage3")
    narrow = {
        key: each.bfloat16() for key, each in zero.held(runs / "stage3")["model"].items() if key != MARKER
    }
    save(narrow, runs / "stage3" / "model.safetensors")
    assert_same(shardflow.load(runs / "stage3"), {k: v for k, v in narrow.items() if k != "lm_head.weight"})
    zero.assert_as_held(runs / "stage3" / STEP, runs / "stage3")


def test_a_model_file_that_is_named_gives_its_own_weights(runs):
    loaded = shardflow.load(runs / "stage2" / STEP / "mp_rank_00_model_states.pt")
    assert loaded["model.norm.weight"].dtype == torch.bfloat16
    with pytest.raises(shardflow.RequestError, match=r"(?s)ZeRO-3.*Name the folder"):
        shardflow.load(runs / "stage3" / STEP / "zero_pp_rank_0_mp_rank_00_model_states.pt")


def test_a_universal_folder_whose_model_file_was_published_stays_published(runs, out):
    folder, hidden = runs / "stage2" / f"{STEP}_universal", runs / "hidden"
    (folder / "zero").rename(hidden)  # so that it is read as it once was
    shardflow.convert(folder, out)
    hidden.rename(folder / "zero")
    again = shardflow.convert(folder, out)
    assert again.status == "already-published"
    assert any("--overwrite publishes the float32 masters" in warning for warning in again.warnings)


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("name", "harm", "words"),
    [
        ("stage2", lambda run: optimizer_file(run, 2).unlink(), "rank 2 is missing"),
        ("stage3", lambda run: optimizer_file(run, 0).unlink(), "rank 0 is missing"),
        ("stage3", lambda run: next((run / STEP).glob("*_2_*model_states.pt")).unlink(), "rank 2 is missing"),
        ("stage1", lambda run: next((run / STEP).glob("*model_states.pt")).unlink(), "no mp_rank_00_model"),
        ("stage2", lambda run: cut_short(optimizer_file(run, 1)), "truncated"),
        (
            "stage2",
            lambda run: swap(optimizer_file(run, 0), optimizer_file(run, 1)),
            "elsewhere than its order",
        ),
        ("stage2", lambda run: (run / STEP / "mp_rank_01_model_states.pt").touch(), "tensor parallelism"),
        ("stage2", lambda run: (run / STEP / "layer_01-model_00-model_states.pt").touch(), "pipeline stages"),
        (
            "stage2",
            lambda run: (run / STEP / "layer_0_expert_0_mp_rank_00_model_states.pt").touch(),
            "experts",
        ),
        ("stage3", lambda run: (run / STEP / "offloaded_tensors").mkdir(), "NVMe"),
        (
            "stage2",
            lambda run: shutil.copy(optimizer_file(run.with_name("stage1"), 0), run / STEP),
            "two saves",
        ),
        (
            "stage2",
            lambda run: shutil.copy(optimizer_file(run.with_name("stage3"), 0), run / STEP),
            "disagree",
        ),
    ],
)
def test_what_is_incomplete_mixed_or_untested_is_refused(runs, out, name, harm, words):
    harm(runs / name)
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(runs / name, out, drop=MARKER)


def test_a_rank_of_another_step_is_refused(runs):
    file, step = optimizer_file(runs / "stage3", 1), torch.tensor(2.0).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(step, torch.tensor(3.0).numpy().tobytes()))
    with pytest.raises(shardflow.RequestError, match="saved at another step"):
        shardflow.load(runs / "stage3")


def test_a_flipped_bit_in_a_master_is_noticed(runs, out):
    file = optimizer_file(runs / "stage3", 0)
    first = zero.held(runs / "stage3")["model"]["model.embed_tokens.weight"][0].numpy().tobytes()
    flip_bit(file, file.read_bytes().index(first))
    with pytest.raises(shardflow.ShardflowError, match="fails the CRC"):
        shardflow.convert(runs / "stage3", out, drop=MARKER)


def test_a_universal_checkpoint_must_have_every_parameter(runs):
    shutil.rmtree(runs / "stage2" / f"{STEP}_universal" / "zero" / "model.norm.weight")
    with pytest.raises(shardflow.RequestError, match=r"zero/model\.norm\.weight/fp32\.pt is missing"):
        shardflow.load(runs / "stage2" / "latest_universal")


def test_a_sweep_finds_each_step_and_waits_for_every_rank(runs, out):
    def look():
        backlog = Backlog(sweep_request(shardflow.Recipe(source=runs, dest=out, drop=MARKER), None, None, 0))
        return backlog, {status.checkpoint.folder: status for status in backlog.statuses}

    for path in runs.glob("*.pt"):
        path.unlink()
    optimizer_file(runs / "stage3", 2).unlink()
    backlog, found = look()
    assert {folder: status.outcome for folder, status in found.items()} == {
        f"stage1/{STEP}": None,
        f"stage2/{STEP}": None,
        f"stage2/{STEP}_universal": None,
        f"stage3/{STEP}": "waiting",
        f"stage3/{STEP}_universal": None,
    }
    for status in (status for status in found.values() if status.outcome is None):
        shardflow.convert(*backlog.urls(status.checkpoint), drop=MARKER)
    assert {status.outcome for status in look()[1].values()} == {"already-published", "waiting"}
    assert json.loads((out / "stage1" / STEP / "config.json").read_text())["model_type"] == "llama"
    assert "model.norm.weight" in read(out / "stage1" / STEP / "model.safetensors")


def test_a_sweep_passes_over_the_state_beside_a_trainers_weights(runs, out):
    step = (runs / "stage1").rename(runs / "checkpoint-2")
    save({"w": torch.ones(2)}, step / "model.safetensors")
    backlog = Backlog(sweep_request(shardflow.Recipe(source=runs, dest=out), None, None, 0))
    assert backlog.search.passed_over[f"checkpoint-2/{STEP}/"] == "the training state of the model around it"


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    root, found = zero.unpack(tmp_path_factory.mktemp("zero")), {}
    for name in ("stage2", "stage3"):
        folder = locate_folder(str(root / name / STEP), None)
        files = sorted(folder.files(), key=lambda file: ("optim" in file, file))
        found[name] = [dict(unfolded(read_index(folder.open(file))[1])) for file in (files[0], *files[-3:])]
    return found


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "150")))
@given(data=st.data())
def test_any_entry_may_be_missing_or_be_another(indexes, data):
    """The result is then a refusal, or tensors whose chunks cover them."""
    files = [dict(index) for index in indexes[data.draw(st.sampled_from(sorted(indexes)))]]
    for _ in range(data.draw(st.integers(1, 3))):
        index = data.draw(st.sampled_from(files))
        path, other = (data.draw(st.sampled_from(sorted(index))) for _ in range(2))
        index[path] = index[other]
        if data.draw(st.booleans()):
            index[path[: data.draw(st.integers(1, len(path)))]] = index.pop(path)
    with contextlib.suppress(shardflow.RequestError):
        states = parameter_states(model_state("m", files[0]), [partition("o", each) for each in files[1:]])
        for tensor in (each for own in states.values() for each in own.values() if isinstance(each, Chunked)):
            assert coverage_fault(tensor.shape, [chunk.box for chunk in tensor.chunks]) is None

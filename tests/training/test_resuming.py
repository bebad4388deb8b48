"""The proof of --training-state is the next step: it must equal that of the run that was never stopped."""

import copy

import accelerate
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions

import shardflow
from tests.checkpoints import assert_same
from tests.oracles import resuming
from tests.oracles.resuming import (
    assert_close,
    model_of,
    resume_with_torch,
    run_trainer,
    save_as_dcp,
    train_with_torch,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODELS = ["llama_tied", "qwen3_moe"]


def carried(source, dest, **options):
    result = shardflow.convert(source, dest, training_state=True, **options)
    assert not [warning for warning in result.warnings if "weights only" in warning]
    assert shardflow.convert(source, dest, training_state=True, **options).status == "already-published"
    shardflow.verify(dest, against=source)
    return dest


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("name", [*MODELS, "granite", "deepseek_v3"])
def test_dcp_to_another_mesh(tmp_path, out, name, is_flat):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    expected = train_with_torch(model_of(name), save_as_dcp(tmp_path / "run", options))
    carried(tmp_path / "run", out, dp_shard=3)
    assert_same(resume_with_torch(model_of(name, trained=False), out), expected)


@pytest.mark.parametrize("name", MODELS)
def test_trainer_to_dcp_and_back(tmp_path, name):
    expected = run_trainer(model_of(name), tmp_path / "run")
    middle = carried(tmp_path / "run" / "checkpoint-2", tmp_path / "dcp", dp_shard=2)
    assert_close(resume_with_torch(model_of(name, trained=False), middle), expected)
    back = carried(middle, tmp_path / "back", layout="hf", format="safetensors")
    assert_same(run_trainer(model_of(name, trained=False), tmp_path / "again", back), expected)


@pytest.mark.parametrize("name", MODELS)
def test_one_group_to_trainers_two(tmp_path, out, name):
    expected = train_with_torch(model_of(name), save_as_dcp(tmp_path / "run"), groups=1)
    carried(tmp_path / "run", out, layout="hf", format="safetensors", max_file_size="300kB")
    assert_close(run_trainer(model_of(name, trained=False), tmp_path / "again", out), expected)


@pytest.mark.parametrize(
    ("layout", "variant"), [("torchtitan", "older"), ("torchtitan", None), ("torchtitan", "fused")]
)
@pytest.mark.parametrize("name", MODELS)
def test_through_renaming_fusing_and_rotary_order(tmp_path, name, layout, variant):
    """tests/consumers has torchtitan itself at the other end."""
    expected = train_with_torch(model_of(name), save_as_dcp(tmp_path / "run"))
    options = {"layout": layout, "layout_option": {"names": variant} if variant else {}, "tp": 2}
    middle = carried(tmp_path / "run", tmp_path / "titan", **options)
    back = carried(middle, tmp_path / "back", layout="hf", format="dcp")
    assert_close(resume_with_torch(model_of(name, trained=False), back), expected)


@pytest.mark.parametrize(("groups", "named"), [(1, False), (2, True)])
@pytest.mark.parametrize("name", MODELS)
def test_accelerates_folder(tmp_path, out, name, groups, named):
    def save(model, optimizer, scheduler):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model, optimizer, scheduler)
        accelerator.save_state(tmp_path / "run")
        model.config.save_pretrained(tmp_path / "run")

    expected = train_with_torch(model_of(name), save, groups=groups, named=named)
    carried(tmp_path / "run", out, format="dcp")
    assert_same(resume_with_torch(model_of(name, trained=False), out, groups=groups, named=named), expected)


def test_a_model_and_its_optimizer_in_memory(tmp_path, out):
    def save(model, optimizer, scheduler):
        model.config.save_pretrained(tmp_path)
        state = resuming.state_of(model, optimizer, scheduler)
        shardflow.convert(state, out, model=tmp_path, training_state=True, format="dcp")

    expected = train_with_torch(model_of("llama"), save)
    assert_same(resume_with_torch(model_of("llama", trained=False), out), expected)


def test_a_frozen_weight_has_no_state(tmp_path, out):
    def build(trained):
        model = model_of("llama", trained)
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        return model

    expected = train_with_torch(build(True), save_as_dcp(tmp_path / "run"))
    result = shardflow.convert(tmp_path / "run", out, training_state=True, layout="hf", format="safetensors")
    assert any(
        "must be frozen to resume: model.layers.0.mlp.up_proj.weight" in text for text in result.warnings
    )
    assert_close(run_trainer(build(False), tmp_path / "again", out), expected)


def test_a_model_without_a_config_in_one_file(tmp_path, out):
    """By the order of its state dict, which has buffers and a tied weight among the parameters."""

    def build():
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        layers[3].weight = layers[0].weight
        return (model := torch.nn.Sequential(*layers)), torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        model(resuming.batch(0)[:, :4].float()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.state_dict()

    step(*(first := build()))
    torch.save({"model": first[0].state_dict(), "optimizer": first[1].state_dict()}, tmp_path / "run.pt")
    carried(tmp_path / "run.pt", out, format="dcp")
    resuming.load_with_torch(*(second := build()), out)
    assert_same(step(*second), step(*first))


def test_verls_and_accelerates_files_to_another_mesh_of_real_ranks(gloo_job, tmp_path):
    gloo_job("resume", tmp_path)
    for name in MODELS:
        for trainer in ("verl", "accelerate"):
            assert_close(**torch.load(tmp_path / f"{name}-{trainer}.pt"))


@pytest.mark.parametrize("moment", ["exp_avg", "exp_avg_sq"])
def test_the_next_step_would_show_one_pair_of_swapped_moments(tmp_path, moment):
    def save(model, optimizer, scheduler):
        state = copy.deepcopy(resuming.state_of(model, optimizer, scheduler))
        gate, up = (
            state["optimizer"]["state"][f"model.layers.1.mlp.{x}_proj.weight"] for x in ("gate", "up")
        )
        gate[moment], up[moment] = up[moment], gate[moment]
        resuming.dcp.save(state, checkpoint_id=tmp_path, no_dist=True)

    expected = train_with_torch(model_of("llama"), save)
    found = resume_with_torch(model_of("llama", trained=False), tmp_path)
    assert max(float((found[key] - expected[key]).abs().max()) for key in expected) > 1e-4

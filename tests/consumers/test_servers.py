"""The vllm and sglang layouts against those servers' own loaders."""

import json

import huggingface_hub
import pytest
import torch

import shardflow
from tests.checkpoints import assert_same, read
from tests.consumers import cases, digests, logits, running
from tests.consumers.cases import Case
from tests.oracles import tiny_models

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IN_PARTS = [
    Case(layout, model, 2, pp)
    for layout in ("vllm", "sglang")
    for model, pp in (("llama_tied", 1), ("qwen3_moe", 2))
]


def logits_job(release):
    job = {"do": "logits", "model": release, "out": f"{release}.logits"}
    if "vision_config" in (config := json.loads((release / "config.json").read_text())):
        job["image"] = f"{release}.image"
        torch.save(logits.image_inputs(config), job["image"])
    return job


@pytest.fixture(scope="module")
def served(tmp_path_factory, models):
    """A case's folder, with our release, the server's logits from it, and the server's own files."""

    def run_batch(root, layout, tp, pp, ep):
        jobs = []
        for case in (case for case in cases.SERVED if (case.layout, *case.mesh) == (layout, tp, pp, ep)):
            folder = root / str(case)
            jobs.append(logits_job(case.convert(models, folder / "ours")))
            if case in IN_PARTS:
                jobs.append(logits_job(case.convert(models, folder / "parts", max_file_size="200kB")))
            if case in cases.SAVED_BY_SERVER:
                source = tiny_models.folder(models, case.model)
                jobs.append({"do": "save", "model": source, "out": folder / "theirs"})
        running.run(layout, layout, root, jobs, tp=tp, pp=pp, ep=ep)

    batch = running.batches(tmp_path_factory, run_batch)
    return lambda case: batch(case.layout, *case.mesh) / str(case)


def assert_same_files(ours, theirs):
    names = sorted(path.name for path in theirs.glob("*.safetensors"))
    assert names
    assert sorted(path.name for path in ours.glob("*.safetensors")) == names
    for name in names:
        assert_same(read(ours / name), digests.widened(read(theirs / name)))


@pytest.mark.parametrize("case", cases.SERVED, ids=str)
def test_the_server_loads_ours(served, models, assert_logits, case):
    assert_logits(case.layout, served(case) / "ours.logits", tiny_models.folder(models, case.model))


@pytest.mark.parametrize("case", IN_PARTS, ids=str)
def test_the_server_loads_ranks_of_several_parts(served, models, assert_logits, case):
    assert list((served(case) / "parts").glob("*-part-2.safetensors"))
    assert_logits(case.layout, served(case) / "parts.logits", tiny_models.folder(models, case.model))


@pytest.mark.parametrize("case", cases.SAVED_BY_SERVER, ids=str)
def test_our_files_equal_the_servers(served, case):
    assert_same_files(served(case) / "ours", served(case) / "theirs")


@pytest.mark.parametrize("case", cases.WITH_EXPERTS, ids=str)
def test_stacked_experts_give_the_servers_files_too(served, models, assert_logits, out, case):
    assert_same_files(case.convert(models, out, stacked=True), served(case) / "theirs")
    stacked = tiny_models.folder(models, case.model, stacked=True)
    assert_logits(case.layout, served(case) / "ours.logits", stacked)


@pytest.mark.parametrize("case", cases.SAVED_BY_SERVER, ids=str)
def test_the_servers_files_go_back_to_the_original(served, models, assert_logits, out, case):
    stated = case.layout if case.family == "phi3" else None  # whose files those are cannot be told
    shardflow.convert(served(case) / "theirs", out, layout="hf", source_layout=stated)
    assert_same(digests.widened(read(out / "model.safetensors")), tiny_models.state(case.model))
    assert_logits(case.layout, served(case) / "ours.logits", out)


@pytest.mark.parametrize("case", [case for case in cases.SERVED if case in cases.DIGESTED], ids=str)
def test_the_digests_are_the_servers(served, case):
    digests.check(str(case), served(case) / "theirs")


def test_smollm2_at_tp_3_in_vllm(tmp_path, assert_logits):
    source = huggingface_hub.snapshot_download(SMOLLM, allow_patterns=["config.json", "model.safetensors"])
    ours, theirs, back = tmp_path / "ours", tmp_path / "theirs", tmp_path / "back"
    shardflow.convert(source, ours, layout="vllm", tp=3)
    jobs = [logits_job(ours), {"do": "save", "model": source, "out": theirs}]
    running.run("vllm", "vllm", tmp_path, jobs, tp=3, pp=1)
    assert_same_files(ours, theirs)
    assert_logits("vllm with SmolLM2", tmp_path / "ours.logits", source, tolerance=1e-3)
    shardflow.convert(theirs, back, layout="hf")
    assert_same(read(back / "model.safetensors"), read(f"{source}/model.safetensors"))

"""Requests that the released version got wrong. Its releases, in corrected/, still count as published."""

import json
import shutil
from pathlib import Path

import pytest

import shardflow
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.request import sweep_request
from tests.checkpoints import read_ranks, snapshot
from tests.compatibility import requests

# By name: the source, the options, and a part of the warning that its old release draws.
CORRECTED = {
    "tutorial-release": ("tutorial.pt", {"model": "gpt2"}, "has keys that are not the model's"),
    "lightning-release": ("lightning.ckpt", {"model": "gpt2"}, "the weights do not fit"),
    "own-tokenizer-release": (
        "own-tokenizer",
        {"model": "llama"},
        "than it would get now (tokenizer_config.json)",
    ),
    "yarn-release": ("llama", {"model": "yarn.json", "layout": "meta"}, "rope_scaling"),
    "readme-release": ("with-readme", {}, "lacks the source's present README.md"),
    "notes-release": ("notes.safetensors", {}, "has other metadata"),
    "live-names-release": ("tied-twice", {"layout": "hf"}, "has other names than save_pretrained writes"),
    "experts-release": ("trainers-experts", {}, "has a trainer's keys"),
    "state-release": ("optimizer.pt", {"dtype": "bfloat16"}, "has cast what must stay precise"),
}
REFUSED_NOW = {"lightning-release": "--select llm", "yarn-release": "yarn"}


@pytest.fixture(autouse=True)
def here(tmp_path):
    with requests.pinned_folder(tmp_path):
        yield


def again(name, **more):
    source, options, _ = CORRECTED[name]
    if not Path(name).exists():
        shutil.copytree(requests.HERE / "corrected" / name, name)
    return shardflow.convert(source, name, **options, **more)


@pytest.mark.parametrize("name", CORRECTED)
def test_it_stays_published_with_a_warning(name):
    result = again(name)
    assert result.status == "already-published"
    assert any(CORRECTED[name][2] in warning for warning in result.warnings), result.warnings
    assert {key for record in result.key_map for key in record.to} == set(read_ranks(result)[0])
    assert shardflow.verify(name, against=CORRECTED[name][0]).comparison.tensors


@pytest.mark.parametrize("name", [name for name in CORRECTED if name not in REFUSED_NOW])
def test_overwrite_brings_it_up_to_date(name):
    assert again(name, overwrite=True, dry_run=True).status == "planned"
    result = again(name, overwrite=True)
    source, options, warning = CORRECTED[name]
    fresh = shardflow.convert(source, "fresh", **options)
    assert (result.status, result.files) == ("published", fresh.files)
    rerun = again(name, overwrite=True)
    assert (rerun.status, [each for each in rerun.warnings if warning in each]) == ("already-published", [])


@pytest.mark.parametrize("name", REFUSED_NOW)
def test_where_there_is_no_right_release_overwrite_refuses_and_leaves_it(name):
    again(name)
    before = snapshot(Path(name))
    with pytest.raises(shardflow.RequestError, match=REFUSED_NOW[name]):
        again(name, overwrite=True)
    assert snapshot(Path(name)) == before


def test_a_wrong_release_that_lacks_a_file_is_not_made_again():
    again("tutorial-release")
    Path("tutorial-release/model.safetensors").unlink()
    with pytest.raises(shardflow.RequestError, match="--overwrite makes it anew"):
        again("tutorial-release")


def test_an_old_cast_is_not_called_byte_for_byte():
    assert again("state-release").verification.cast == "bfloat16"
    assert (
        "cast" not in json.loads(Path("state-release/optimizer.shardflow.json").read_text())["verification"]
    )


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_sweep_skips_it(overwrite):
    shutil.copytree(requests.HERE / "corrected" / "own-tokenizer-release", "out")
    recipe = shardflow.Recipe(source="own-tokenizer", dest="out", model="llama", overwrite=overwrite)
    assert [each.outcome for each in Backlog(sweep_request(recipe, None, None, 0)).statuses] == [
        "already-published"
    ]

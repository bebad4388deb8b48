"""The docs' examples run, and their links lead somewhere. test_guides.py runs the guides."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

import shardflow
from shardflow.cli.main import app
from shardflow.layouts import LAYOUTS
from shardflow.models.configs import PRESETS, cosmos_model, video2world
from tests import examples
from tests.examples import GUIDES, PAGES, ROOT, blocks, commands

AT_HAND = """
import os, torch, shardflow, torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
model = torch.nn.Linear(2, 2)
"""


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    examples.furnish(folder := tmp_path_factory.mktemp("examples"))
    return folder


@pytest.fixture
def here(furnished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "here"))
    return tmp_path / "here"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page not in examples.NEEDING_PREFECT]
)
def test_the_commands_of_a_page_run_in_order(page, here, bucket, monkeypatch):
    examples.as_default_store(bucket, here / "model.pt", monkeypatch)
    for program, *arguments in (words for words in commands(page) if words[0] != "make"):
        assert program == "shardflow"
        result = CliRunner().invoke(app, examples.in_bucket(arguments, bucket))
        assert result.exit_code == 0, f"{arguments}\n{result.output}"


def test_the_python_of_every_page_runs(here):
    code = [block for page in PAGES for block in blocks(page, "python")]
    assert len(code) >= 4
    done = subprocess.run([sys.executable, "-c", "\n".join([AT_HAND, *code])], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_make_knows_every_target_that_is_named():
    text = "".join(path.read_text() for path in (PAGES | GUIDES).values())
    targets = set(re.findall(r"(?:`|^)make ([a-z0-9-]+)", text, re.M))
    assert {"demo", "test", "test-gpu"} <= targets
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def test_the_files_that_are_shown(here):
    (params,), (excerpt,) = blocks("layouts.md", "json"), blocks("layouts.md", "yaml")
    assert cosmos_model(json.loads(params), "the docs") == video2world(PRESETS["cosmos-4b"])
    whole = yaml.safe_load((ROOT / "deployments" / "layouts" / "gpt2.yaml").read_text())
    assert yaml.safe_load(excerpt)["tensors"].items() <= whole["tensors"].items()


def test_the_tables_that_are_shown():
    excerpt, family = map(yaml.safe_load, blocks("tables.md", "yaml"))
    whole = yaml.safe_load((ROOT / "deployments" / "layouts" / "fused.yaml").read_text())
    assert excerpt["keys"].items() <= whole["keys"].items()
    assert family == yaml.safe_load((ROOT / "src/shardflow/models/families/glm4_moe.yaml").read_text())


def test_the_matrix_of_families_is_what_their_files_say():
    text = PAGES["layouts.md"].read_text().partition("| Family | `model_type` |")[2].partition("\n\n")[0]
    header, _, *rows = text.splitlines()
    layouts, shown = re.findall(r"`(\w+)`", header), set()
    for _, _, types, *cells, _ in (row.split("|") for row in rows):
        proven = [layout for layout, cell in zip(layouts, cells, strict=True) if cell.strip()]
        shown |= {(family, layout) for family in re.findall(r"`(\w+)`", types) for layout in proven}
    assert shown == {(family, layout) for layout in layouts for family in LAYOUTS[layout].families}


def test_the_demo_the_recipe_and_the_vllm_guide_make_one_request():
    _, source, dest, *flags, _ = examples.demo()
    options = {flag.removeprefix("--"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    recipe = yaml.safe_load((ROOT / "deployments" / "recipes" / "smollm2-vllm-tp3.yaml").read_text())
    assert shardflow.Recipe(**recipe) == shardflow.Recipe(source=source, dest=dest, **options)
    assert " ".join([source, "smollm2-vllm", *flags]) in GUIDES["serve-with-vllm.md"].read_text()


@pytest.mark.parametrize("page", (PAGES | GUIDES).values(), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

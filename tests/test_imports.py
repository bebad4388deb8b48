"""The import rules of docs/architecture.md."""

import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import shardflow

ROOT = Path(__file__).parent.parent
LEVELS = ["storage", "engine", "tasks", "flows", "cli"]


@pytest.fixture(scope="module")
def graph():
    graph = grimp.build_graph(
        "shardflow", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    # Inside `build_mesh`, which only training code calls.
    graph.remove_import(importer="shardflow.parallel_dims", imported="shardflow.device_mesh")
    return graph


def folder(module):
    name = [*module.split("."), ""][1]
    return name if name in LEVELS else "engine"


def ours(graph):
    return {module for module in graph.modules if module.split(".")[0] == "shardflow"}


def test_the_graph_holds_every_source_file(graph):
    assert len(ours(graph)) == sum(1 for level in LEVELS for _ in (ROOT / level).rglob("*.py"))


def test_imports_point_down(graph):
    upward = [
        (module, imported)
        for module in ours(graph)
        for imported in graph.find_modules_directly_imported_by(module) & ours(graph)
        if LEVELS.index(folder(imported)) > LEVELS.index(folder(module))
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("library", "allowed"),
    [("prefect", {"flows", "tasks"}), ("fsspec", {"storage"}), ("torch", {"engine"})],
)
def test_a_library_stays_in_its_folders(graph, library, allowed):
    assert {folder(module) for module in graph.find_modules_that_directly_import(library)} == allowed


def test_the_verifier_shares_no_planning_or_execution(graph):
    reached = graph.find_upstream_modules("shardflow.verifier", as_package=True)
    forbidden = {"lazy", "planner", "plan", "executor", "evaluation", "numerics", "loading"}
    assert {f"shardflow.{name}" for name in forbidden} <= ours(graph)
    assert reached & {f"shardflow.{name}" for name in forbidden} == set()


@pytest.mark.parametrize("module", ["index", "formats", "layouts", "source", "targeting", "plan", "storage"])
def test_planning_needs_no_torch(graph, module):
    assert not graph.chain_exists(f"shardflow.{module}", "torch", as_packages=True)


def test_no_module_hides_a_public_name(graph):
    assert {f"shardflow.{name}" for name in shardflow.__all__} & ours(graph) == set()
    assert all(callable(getattr(shardflow, name)) for name in shardflow.__all__)


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], {"torch", "prefect", "pydantic"}),
        (["inspect", "{source}"], {"torch", "prefect"}),
        (["convert", "{source}", "{out}", "--tp", "2", "--dry-run"], {"torch", "prefect"}),
        (["convert", "{source}", "{out}", "--tp", "2"], {"prefect"}),
    ],
)
def test_commands_import_only_what_they_need(cosmos, out, arguments, absent):
    arguments = [argument.format(source=cosmos, out=out) for argument in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "shardflow.cli", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert imported & absent == set()

"""What import-linter, which holds the layers of pyproject.toml, cannot check."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import shardflow

ROOT = Path(__file__).parent.parent


def test_the_linter_sees_through_the_links():
    seen = grimp.build_graph("shardflow", cache_dir=None).modules
    folders = [ROOT / name for name in ("src", "flows", "tasks", "storage")]
    assert len(seen) == len({file.resolve() for folder in folders for file in folder.rglob("*.py")})


def test_few_modules_lie_loose():
    assert len(list((ROOT / "src/shardflow").glob("*.py"))) <= 8


def test_no_module_hides_a_public_name():
    assert {module.name for module in pkgutil.iter_modules(shardflow.__path__)}.isdisjoint(shardflow.__all__)
    assert all(callable(getattr(shardflow, name)) for name in shardflow.__all__)


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        # The flags are made from the recipe, so pydantic is needed, but nothing of the engine.
        (
            ["--help"],
            {"torch", "prefect", "shardflow.layouts", "shardflow.formats", "shardflow.storage.folder"},
        ),
        (["inspect", "{source}"], {"torch", "prefect", "rich"}),
        (["convert", "{source}", "{out}", "--tp", "2", "--dry-run"], {"torch", "prefect"}),
        (["convert", "{source}", "{out}", "--tp", "2", "--device", "cpu"], {"torch", "prefect"}),
        (["convert", "{source}", "{out}", "--tp", "2", "--dtype", "float32"], {"prefect"}),
    ],
)
def test_commands_import_only_what_they_need(cosmos, out, arguments, absent):
    arguments = [argument.format(source=cosmos, out=out) for argument in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "shardflow.cli", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert imported & absent == set()

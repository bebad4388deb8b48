"""An option is declared as a field of the recipe, and everything else follows from that or is held to it."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardflow
from shardflow.layouts import LAYOUTS
from shardflow.pipeline.fingerprint import shaping_options
from shardflow.schema import keywords
from shardflow.schema.recipe import OPTIONS, options_of
from tests.schema.options_page import PAGE, options_page

ROOT = Path(__file__).parents[2]
NEW_OPTION = '''
    trial: values.Ranks = _output(1, "Trial ranks", "N", _LOAD)
    """How many ranks take part."""
'''
SIGHTINGS = """
import json, sys
from typer.testing import CliRunner
import shardflow
from shardflow.cli.main import app
from shardflow.flows.catalogue import DEPLOYMENTS
from tests.schema.options_page import options_page
from tests.schema.test_options import keyword_problems

source, out = sys.argv[1:]
CliRunner().invoke(app, ["convert", source, out, "--trial", "2"])
print(json.dumps({
    "help": CliRunner().invoke(app, ["convert", "--help"], env={"COLUMNS": "200"}).stdout,
    "forms": {flow.name: flow.parameters.properties for flow, _ in DEPLOYMENTS},
    "page": options_page(),
    "loaded": len(shardflow.load(source, trial=2)),
    "keywords": keyword_problems(),
}))
"""


def keyword_problems():
    problems = []
    for call in ("convert", "load", "inspect", "compare"):
        typed = getattr(keywords, f"{call.capitalize()}Options")
        wanted = options_of(call).keys() - inspect.signature(getattr(shardflow, call)).parameters.keys()
        place = f"{typed.__name__} in src/shardflow/schema/keywords.py"
        problems += [f"add {name} to {place}" for name in sorted(wanted - typed.__optional_keys__)]
        problems += [f"remove {name} from {place}" for name in sorted(typed.__optional_keys__ - wanted)]
    return problems


def test_the_typed_keywords_are_the_options():
    assert keyword_problems() == []


def test_the_page_is_up_to_date():
    assert PAGE.read_text() == options_page(), "run `make options-page`"


def test_every_field_is_an_option_with_help():
    assert shardflow.Recipe.model_fields.keys() - OPTIONS.keys() == {"source", "dest"}
    assert [name for name, option in OPTIONS.items() if not option.help.endswith(".")] == []


def test_the_help_names_the_layouts():
    """It cannot ask them, because they are slow to import."""

    def named(option):
        return {word.strip(",.") for word in OPTIONS[option].help.split()} & LAYOUTS.keys()

    assert named("layout") == LAYOUTS.keys(), "edit the docstring of Recipe.layout"
    staged = {name for name, layout in LAYOUTS.items() if layout.table.stages}
    assert named("pp") == staged, "edit the docstring of Recipe.pp"


@pytest.mark.parametrize(
    "name", [name for name, option in OPTIONS.items() if option.secret or option.metavar == "URL"]
)
def test_no_secret_reaches_a_repr_or_a_manifest(name):
    recipe = shardflow.Recipe(source="x", **{name: "https://example.invalid/a.yaml?token=hunter2"})
    assert "hunter2" not in repr(recipe), "declare it with secret=True"
    assert "hunter2" not in str(shaping_options(recipe)), "record only its name in `shaping_options`"


def test_one_new_field_is_a_flag_a_control_a_row_and_part_of_the_release(tmp_path, cosmos, out):
    package = shutil.copytree(Path(shardflow.__file__).parent, tmp_path / "src" / "shardflow")
    recipe, after_the_fields = package / "schema" / "recipe.py", "\n    def __init__("
    recipe.write_text(recipe.read_text().replace(after_the_fields, NEW_OPTION + after_the_fields))
    command = [sys.executable, "-c", SIGHTINGS, cosmos, out]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)

    assert "--trial N How many ranks take part. Default: 1." in " ".join(seen["help"].split())
    assert "| `--trial N` | 1 | How many ranks take part. | sweep, load | yes |" in seen["page"]
    assert [name for name, form in seen["forms"].items() if "trial" in form] == ["convert", "sweep"]
    assert seen["forms"]["convert"]["trial"] == {
        "title": "Trial ranks",
        "description": "How many ranks take part.",
        "type": "integer",
        "minimum": 1,
        "default": 1,
        "position": len(seen["forms"]["convert"]) - 1,
    }
    assert json.loads((out / "model.shardflow.json").read_text())["recipe"]["trial"] == 2
    assert seen["loaded"] == 25
    assert seen["keywords"] == [
        f"add trial to {typed} in src/shardflow/schema/keywords.py"
        for typed in ("ConvertOptions", "LoadOptions")
    ]

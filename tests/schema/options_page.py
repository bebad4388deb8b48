"""docs/options.md, from the recipe's fields and the command's own flags. `make options-page` writes it."""

import itertools
from pathlib import Path

import typer

from shardflow.cli.main import app
from shardflow.schema.recipe import OPTIONS
from shardflow.tasks.markdown import table

PAGE = Path(__file__).parents[2] / "docs" / "options.md"
_COMMANDS = ("sweep", "load", "inspect", "verify", "compare", "shard", "merge", "audit")
_HEADER = ("Option", "Default", "Meaning", "Also in", "Recorded")
_INTRODUCTION = """\
<!-- `make options-page` writes this page from src/shardflow/schema/recipe.py. Edit that file. -->

# Options

These are the options of `shardflow convert`. Each has one name everywhere:

| Where | Spelling |
| --- | --- |
| Command line | `--keep-dtype '*norm*'`; repeat a flag to give several values |
| Recipe file | `keep_dtype: ["*norm*"]`, or `keep-dtype` |
| Python | `keep_dtype=["*norm*"]`; a single string counts as a list of one, and `None` as the default |
| Prefect | The parameter `keep_dtype`, with a control on the run form |

A SIZE takes decimal units (`5GB`) or binary ones (`512MiB`). A GLOB's `*` also matches dots. A URL is a path
or an [fsspec URL](storage.md). Paths in a recipe file are relative to the working directory;
[deployments/recipes](../deployments/recipes) has examples.

**Also in** names the other [commands](commands.md), flows and Python calls that take the option.
**Recorded** options stand in the [manifest](manifest.md), and another value makes another release. `--model`
and `--world-size` count too, through the model and the mesh that they lead to.
"""
_NOTES = {
    "Output": "See [Layouts](layouts.md) for layouts and their variants, [Tokenizers](tokenizers.md) for "
    "companions, and [the manifest](manifest.md) for what `--overwrite` replaces. "
    "In the sweep, `require_finite` is on by default.",
    "The rest of the mesh, for DCP": "See [Training checkpoints](training.md).",
    "Computing new values, in this order": "See [Quantised weights, adapters and averages](formulas.md).",
    "Keys": "The default remap applies first, then `--select`, `--drop` and `--rename`.",
    "Storage": "See [Storage](storage.md). Prefect stores parameters in clear, so [the flows](service.md) "
    "take the name of a block in place of `--source-option` and `--dest-option`.",
    "Running": "See [Scaling](scaling.md) for GPUs and Ray. `--cluster` implies `--prefect`. `--recipe`, "
    "`--prefect`, `--json` and `--debug` exist only on the command line. In `load`, the default device is "
    "`cpu`.",
}


def _row(flag, commands):
    spelling = ", ".join(f"`{f'{name} {flag.metavar}'.strip()}`" for name in flag.opts + flag.secondary_opts)
    if (option := OPTIONS.get(flag.name)) is None:
        others = [name for name, each in commands.items() if flag.name in (p.name for p in each.params)]
        others.remove("convert")
        return [spelling, "off" if flag.is_flag else "", flag.help, ", ".join(others), ""]
    meaning = option.help + (" Repeatable." if option.repeats else "")
    others = sorted(option.commands - {"convert"}, key=_COMMANDS.index)
    return [spelling, option.shown_default, meaning, ", ".join(others), "yes" if option.shapes_output else ""]


def options_page():
    commands = typer.main.get_command(app).commands
    panels = {}
    for flag in commands["convert"].params:
        if flag.param_type_name == "option":
            panels.setdefault(flag.rich_help_panel, []).append(_row(flag, commands))
    sections = [(f"## {name}", table(_HEADER, rows), _NOTES.get(name)) for name, rows in panels.items()]
    return "\n\n".join(filter(None, itertools.chain([_INTRODUCTION.rstrip()], *sections))) + "\n"


if __name__ == "__main__":
    PAGE.write_text(options_page())

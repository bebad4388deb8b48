"""A program that was written against the released version keeps working. Additions are allowed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.surface import surface


def choices_apart(things):
    """Each choice of a form's field as an entry of its own, so that a new one is an addition.

    No program can tell where the form shows a field, nor a default of null from none. The order and the
    defaults that programs rely on are those of the flow's parameters."""
    for aspects in things.values():
        for position, entry in enumerate(aspects.get("form", ())):
            name, _, facts = entry.partition(" ")
            facts = json.loads(facts)
            aspects.setdefault("choices", []).extend(f"{name} = {each}" for each in facts.pop("enum", ()))
            facts = {fact: value for fact, value in facts.items() if fact != "position" and value is not None}
            aspects["form"][position] = f"{name} {json.dumps(facts)}"
    return things


RELEASED = choices_apart(json.loads(Path(__file__).with_name("surface.json").read_text()))


@pytest.fixture(scope="module")
def today():
    return choices_apart(surface())


def is_positional(parameter):
    return parameter.split()[1].startswith("positional")


def is_required(entry):
    """Of a signature's parameter, or of a command's argument or flag."""
    words = entry.split()
    return "required" in words or ("=" not in words and words[-1].endswith(("keyword", "only")))


@pytest.mark.parametrize("name", RELEASED)
def test_nothing_is_lost_or_reordered(today, name):
    for aspect, released in RELEASED[name].items():
        now = today[name][aspect]
        assert [entry for entry in now if entry in released] == released, aspect


@pytest.mark.parametrize("name", RELEASED)
def test_an_addition_is_optional_and_shifts_no_argument(today, name):
    for aspect, released in RELEASED[name].items():
        now = today[name][aspect]
        assert [entry for entry in now if entry not in released and is_required(entry)] == [], aspect
        if aspect.endswith("parameters"):
            positional = list(filter(is_positional, released))
            assert now[: len(positional)] == positional, aspect
        elif aspect == "arguments":
            assert now[: len(released)] == released
        elif aspect == "required":
            assert now == released


def test_the_command_runs_as_a_module(cosmos):
    command = [sys.executable, "-m", "shardflow.cli", "inspect", cosmos, "--json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(printed)["source"]["layout"] == "cosmos"

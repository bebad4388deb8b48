"""What is made of the text that users put into the form, and the words in which it answers."""

import pytest
from prefect.utilities.names import generate_slug

from shardflow.flows.compare import compare
from shardflow.flows.convert import convert
from shardflow.flows.definition import is_random_name
from shardflow.flows.form import flag_labels
from shardflow.flows.parameters import recipe_of
from shardflow.flows.sweep import sweep
from shardflow.tasks.form_words import in_form_words, keep_as_written, naming_fields
from tests.checkpoints import save_cosmos
from tests.training.test_state import run, saved_run

PATHS = {"source": "/a", "dest": "/b"}


@pytest.mark.parametrize(
    ("field", "given", "taken"),
    [
        ("dest", " s3://bucket/my model\t\r\n", "s3://bucket/my model"),
        ("model", "\u00a0cosmos-4b ", "cosmos-4b"),
        ("staging", " ", None),
        ("memory", " 8KiB ", 8192),
        ("drop", ["a.*\r\n\n b.* ", "", None, " ", "c"], ("a.*", "b.*", "c")),
        ("drop", "a\nb", ("a", "b")),
        ("adapter", [None], ()),
        ("rename", ["a=b\nc="], ("a=b", "c=")),
        ("layout_option", ["rope=v1\nqk_norm=reorder", ""], {"rope": "v1", "qk_norm": "reorder"}),
    ],
)
def test_white_space_is_ignored_and_each_line_is_an_entry(field, given, taken):
    assert getattr(recipe_of(PATHS | {field: given}), field) == taken


def test_weights_may_be_numbers_or_lines():
    parameters = PATHS | {"average_with": ["/c\n/d\n/e"], "average_weights": [0.5, None, "2\n1", 0]}
    assert recipe_of(parameters).average_weights == (0.5, 2, 1, 0)


@pytest.mark.parametrize(
    ("flow", "advice", "shown"),
    [
        (convert, "so --ep 2 needs --tp 2.", 'so "Expert-parallel ranks" 2 needs "Tensor-parallel ranks" 2.'),
        (convert, "(or give --model)", '(or give "Model")'),
        (convert, "--no-default-remap keeps it", 'switching off "Default remap" keeps it'),
        (convert, "it needs --source-option", 'it needs "Source credentials"'),
        (compare, "it needs --source-option", 'it needs "Credentials for A"'),
        (convert, "/runs/a --tp 2/x.pt: give --name", '/runs/a --tp 2/x.pt: give "Release name"'),
    ],
)
def test_advice_names_fields(flow, advice, shown):
    with naming_fields(flag_labels(flow.parameters.properties)):
        keep_as_written(["./a --tp 2/", ["/x/--tp/y"]])
        assert in_form_words(advice) == shown


@pytest.mark.parametrize(
    "text",
    ["/x/--tp/y", "a--tp", "--tp.pt", "--tp/x", "sglang --model-path x --tp-size 2", "w --drop b: odd"],
)
def test_users_text_and_other_programs_flags_stay(text):
    with naming_fields(flag_labels(convert.parameters.properties)):
        keep_as_written(["w --drop b"])
        assert in_form_words(text) == text


def test_a_sweep_leaves_the_paths_that_it_finds_as_they_are(server, tmp_path, out):
    save_cosmos(tmp_path / "runs" / "a --tp 2" / "model.pt")
    state = sweep(str(tmp_path / "runs"), str(out), drop="none", min_age=0, return_state=True)
    for text in (state.message, server.report(state.state_details.flow_run_id)):
        assert '"Drop" none matches no key' in text
        assert "a --tp 2/model.pt" in text
        assert "Tensor-parallel" not in text


def test_a_consumers_command_keeps_the_flags_that_we_have_too(server, tmp_path, out):
    source, options = saved_run(tmp_path / "run", run()), {"global_batch_size": 8, "min_lr": 0.01}
    state = convert(
        str(source), str(out), layout="megatron", training_state=True, **options, return_state=True
    )
    assert " --min-lr 0.01 " in server.report(state.state_details.flow_run_id)


def test_prefects_random_names_are_told_from_typed_ones():
    assert sum(is_random_name(generate_slug(2)) for _ in range(500)) > 400
    typed = ["my-release", "tiny-llama", "Brave-Otter", "otter", "brave-otter-2", "a → tp 2"]
    assert list(filter(is_random_name, typed)) == []

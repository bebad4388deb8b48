"""Any quantisation or adapter config gives a result or our own error. FUZZ_EXAMPLES sets the tries."""

import contextlib
import copy
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from tests.checkpoints import save_json
from tests.oracles.quantised import SCHEMES, save_quantised
from tests.verifier.formula_faults import FORMULA_REQUESTS

EXAMPLES = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "150")))
_WORDS = [
    "",
    "(",
    "(?i)x",
    "*",
    "gptq",
    "awq",
    "fp8",
    "mxfp4",
    "block",
    "group",
    "tensor",
    "float",
    "q_proj",
    "\ud800",
]
_PLAIN = st.sampled_from(
    [None, True, False, -1, 0, 1, 2, 4, 8, 16, 2**70, 10**400, 0.5, 1e308, float("nan"), *_WORDS]
)
VALUES = st.recursive(
    _PLAIN,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_WORDS), inner, max_size=2),
    max_leaves=4,
)
_FURTHER = [
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "target_parameters",
    "init_lora_weights",
    "use_rslora",
]
_FURTHER += ["dynamic", "format", "block_structure", "group_size", "symmetric", "desc_act", "sparsity_config"]


def edited(document, draw):
    """One or two of its fields, at any depth, get other values or are removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        holders = [document]
        for holder in holders:
            holders += [value for value in holder.values() if isinstance(value, dict)]
        holder = holders[draw(st.integers(0, len(holders) - 1))]
        name = draw(st.sampled_from([*holder, *_FURTHER]))
        holder[name] = draw(VALUES)
        if draw(st.integers(0, 5)) == 0:
            del holder[name]
    return document


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {
        name: save_quantised(tmp_path_factory.mktemp("q"), SCHEMES[name], num_hidden_layers=1)
        for name in SCHEMES
    }
    return {
        name: (folder, json.loads((folder / "config.json").read_text())) for name, folder in folders.items()
    }


@EXAMPLES
@given(st.sampled_from(list(SCHEMES)), st.data())
def test_quantisation_configs(sources, name, data):
    source, config = sources[name]
    changed = edited(config["quantization_config"], data.draw)
    save_json(config | {"quantization_config": changed}, source / "config.json")
    for options in ({"dequantize": True}, {"tp": 2}):
        with contextlib.suppress(shardflow.RequestError):
            assert shardflow.convert(
                source, source.with_suffix(".out"), dry_run=True, **options
            ).model_dump_json()


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    fields = FORMULA_REQUESTS["dora"](tmp_path_factory.mktemp("adapted"))
    return fields, json.loads((fields["adapter"] / "adapter_config.json").read_text())


@EXAMPLES
@given(st.data())
def test_adapter_configs(adapted, data):
    fields, config = adapted
    save_json(edited(config, data.draw), fields["adapter"] / "adapter_config.json")
    with contextlib.suppress(shardflow.RequestError):
        assert shardflow.convert(
            dest=fields["source"].with_suffix(".out"), dry_run=True, **fields
        ).model_dump_json()

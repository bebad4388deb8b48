from pathlib import Path

import pytest

import shardflow
from shardflow.schema.recipe_file import read_recipe_file
from tests.checkpoints import COSMOS, save_json

EXAMPLES = sorted((Path(__file__).parents[2] / "deployments" / "recipes").iterdir())


def test_all_bad_fields_are_reported_together():
    with pytest.raises(shardflow.RequestError) as caught:
        shardflow.Recipe(
            tp=0, layout="cosmos_te", memory="512", dtype="int8", split="a", name="../x", overwite=True
        )
    assert caught.value.problems == [
        "source: required",
        "tp: expected greater than or equal to 1, found 0",
        "layout: expected cosmos, cosmos-te, cosmos-diffusion, hf, transformers, vllm, sglang, meta, "
        "torchtitan, megatron, plain or a .yaml or .json file, found 'cosmos_te' (did you mean cosmos-te?)",
        "name: '../x' cannot be the stem of a file name",
        "dtype: expected 'bfloat16', 'float16', 'float32' or 'float64', found 'int8'",
        "split: expected GLOB:DIM, found 'a'",
        "memory: 512 bytes is too little; give a unit, as in 512MiB",
        "overwite: unknown field (did you mean overwrite?)",
    ]


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 1 << 29), ("1.5 GB", 15 * 10**8), ("2Gi", 1 << 31), ("64m", 64 * 10**6), (9999, 9999)],
)
def test_sizes(text, size):
    assert shardflow.Recipe(source="x", memory=text).memory == size


@pytest.mark.parametrize(
    "fields",
    [
        {"tp": True},
        {"memory": "1,5GB"},
        {"memory": "-1GB"},
        {"rename": "(=x"},
        {"rename": "a{99999999999999999999}=b"},
        {"rename": "a=\udcff"},
        {"name": "a-tp-0-of-2"},
        {"device": "gpu"},
    ],
)
def test_values_that_could_be_misread(fields):
    with pytest.raises(shardflow.RequestError, match=f"{next(iter(fields))}: "):
        shardflow.Recipe(source="x", **fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_scalars_stay_as_typed(tmp_path, encoding):
    text = "source: no\r\nname: 010\r\ntp: 08\r\nkeep-dtype: '*norm*'\r\nmodel:\r\nrequire_finite: yes\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    recipe = shardflow.Recipe(**read_recipe_file(str(tmp_path / "r.yaml")))
    assert recipe == shardflow.Recipe(
        source="no", name="010", tp=8, keep_dtype=["*norm*"], require_finite=True
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.yaml", "tp: 2\ntp: 4", "line 2: tp is given twice"),
        ("r.json", '{"tp": 2, "tp": 4}', "tp is given twice"),
        ("r.yaml", "drop: *.bias", "needs quotes"),
        ("r.yaml", "tp:", "gives no value for tp"),
        ("r.yaml", "- tp", "must hold fields and values"),
        ("r.yaml", "", "must hold fields and values"),
    ],
)
def test_bad_recipe_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(shardflow.RequestError, match=message):
        read_recipe_file(str(tmp_path / name))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_example_recipes_are_valid(path):
    assert shardflow.Recipe(**read_recipe_file(str(path))).dest


def test_a_misspelt_rotary_version_is_not_taken_for_the_default(cosmos, tmp_path):
    params = {
        key.replace("pytorch_rope_version", "pytorch_rope_verison"): value for key, value in COSMOS.items()
    }
    with pytest.raises(shardflow.RequestError, match="did you mean pytorch_rope_version"):
        shardflow.load(cosmos, model=save_json(params, tmp_path / "params.json"))


def test_convert_takes_a_recipe_and_overrides(cosmos, out):
    assert (
        shardflow.convert(shardflow.Recipe(source=cosmos, tp=2, name="x"), out, tp=4).files[3].name
        == "x_model_mp_3.pt"
    )


def test_choices_ignore_letter_case_and_paths_keep_theirs():
    choices = {"layout": "vLLM", "source_layout": "HF", "format": "SafeTensors", "dtype": "torch.BF16"}
    choices |= {"replicas": "First", "device": "CPU", "cluster": "Local", "layout_option": "Scales=NO"}
    lower = {field: value.lower() for field, value in choices.items()}
    assert shardflow.Recipe(source="a", **choices) == shardflow.Recipe(source="a", **lower)
    recipe = shardflow.Recipe(source="a", layout="My.YAML", cluster="Head:1", dest_option="Key=Value")
    assert (recipe.layout, recipe.cluster, recipe.dest_option) == ("My.YAML", "Head:1", {"Key": "Value"})

"""Finding the source, remapping its keys, and refusing what cannot be right."""

import io
import json
import shutil

import fsspec
import pytest
import torch

import shardflow
from benchmarks import synthetic
from tests.checkpoints import (
    COSMOS,
    assert_same,
    distinct,
    read_ranks,
    save,
    save_copies,
    save_json,
    save_ranks,
    snapshot,
)
from tests.oracles import reference

STATE = synthetic.state_dict(COSMOS)
A, B = distinct("a", (4, 6)), distinct("b", (6,))


def refusal(source, out, **options):
    with pytest.raises(shardflow.RequestError) as caught:
        shardflow.convert(source, out, **options)
    assert not out.exists()
    return caught.value


def test_every_problem_is_listed_once_with_the_legal_sizes(tmp_path, out):
    extras = {f"model.layers.{n}.gate": A for n in range(2)}
    error = refusal(
        save(STATE | extras, tmp_path / "model.pt"),
        out,
        tp=3,
        dtype="float32",
        keep_dtype="nothing",
        drop="none",
    )
    assert str(error).splitlines() == [
        f"cannot shard {tmp_path}/model.pt across 3 ranks. This model shards across 1, 2 or 4 ranks.",
        "  --drop none matches no key",
        "  --keep-dtype nothing matches no key",
        "  model.layers.{0-1}.attention.wq.weight: 8 heads do not divide by 3",
        "  model.layers.{0-1}.attention.wk.weight: 4 KV heads do not divide by 3",
        "  model.layers.{0-1}.attention.wv.weight: 4 KV heads do not divide by 3",
        "  model.layers.{0-1}.attention.wo.weight: 8 heads do not divide by 3",
        "  model.layers.{0-1}.feed_forward.w1.weight: 80 rows do not divide by 3",
        "  model.layers.{0-1}.feed_forward.w2.weight: 80 columns do not divide by 3",
        "  model.layers.{0-1}.feed_forward.w3.weight: 80 rows do not divide by 3",
        "  model.layers.{0-1}.gate: cosmos has no rule for splitting it",
        "Cover such keys with --split GLOB:DIM, --replicate GLOB or --drop GLOB.",
        "--split cuts equal blocks. For a fused tensor, or to keep heads whole, write a layout file.",
    ]


def test_rules_cover_unknown_keys_and_the_manifest_remembers_them(tmp_path, out):
    source = save(STATE | {"x.a": A, "x.b": B, "x.c": B}, tmp_path / "model.pt")
    result = shardflow.convert(source, out, tp=2, split="*.a:-1", replicate="x.b", drop="x.c")
    assert_same(read_ranks(result)[1], reference.split(STATE, 2)[1] | {"x.a": A[:, 3:], "x.b": B})
    assert_same(shardflow.load(out, tp=2, rank=0), read_ranks(result)[0])
    assert [key.source for key in result.key_map] == [*STATE, "x.a", "x.b", "x.c"]
    (out / "model.shardflow.json").unlink()
    assert "x.a: cosmos has no rule for splitting it" in refusal(out, tmp_path / "merged").problems


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"split": "a:2", "replicate": "b"}, "a: --split a:2 does not fit its float32 [4, 6]"),
        ({"split": "*:0", "replicate": "b"}, "b: --split *:0 and --replicate b disagree"),
        ({"split": "c:0", "replicate": "*"}, "--split c:0 matches no key that needs a rule"),
        ({"split": "a:1", "replicate": "*", "tp": 4}, "a: 6 columns do not divide by 4"),
        ({"drop": "aa"}, "--drop aa matches no key (did you mean a?)"),
        ({"select": "c"}, "--select c matches no key"),
        ({"rename": "b=a"}, "a: both a and b would get this name"),
        ({"rename": "b="}, "b: would get an empty name"),
        ({"layout": "cosmos"}, "cannot go from plain to cosmos. Its keys match no layout."),
        ({"layout": "hf"}, "hf needs the model's config.json; give it with --model"),
        ({"layout_option": "rope=v1"}, "--layout-option rope: plain takes no options"),
        (
            {"rename": "a=__metadata__", "format": "safetensors"},
            "__metadata__: safetensors reserves this name",
        ),
    ],
)
def test_rules_that_do_not_fit(tmp_path, out, options, problem):
    problems = refusal(save({"a": A, "b": B}, tmp_path / "m.pt"), out, **{"tp": 2} | options).problems
    assert any(found.startswith(problem) for found in problems), problems


def test_one_family_does_not_become_another(cosmos, llama, out):
    assert "cosmos cannot hold llama models" in str(refusal(llama, out, layout="cosmos"))
    assert "describes a llama model" in str(refusal(cosmos, out, layout="hf", model=llama))


def test_wrappers_go_as_whole_segments_only(tmp_path):
    keys = {
        "module._orig_mod.layers.0._checkpoint_wrapped_module.w": "layers.0.w",
        "submodule.module_list.w": "submodule.module_list.w",
        "scheduler.alphas": "scheduler.alphas",
        "net.model.layers.3.mlp.down_projs": "net.model.layers.3.mlp.experts.down_projs",
    }
    source = save(dict.fromkeys(keys, B), tmp_path / "m.pt")
    assert list(shardflow.load(source)) == list(keys.values())
    assert list(shardflow.load(source, default_remap=False)) == list(keys)


def test_a_collision_after_unwrapping_is_refused(tmp_path, out):
    error = refusal(save({"module.w": A, "w": B}, tmp_path / "m.pt"), out)
    assert error.problems == ["w: both module.w and w would get this name"]


def test_extra_state_of_any_kind_is_dropped_and_listed(tmp_path, out):
    values = (io.BytesIO(b"fp8"), None, torch.empty(0, dtype=torch.uint8))
    extra = {f"model.layers.0.{n}._extra_state": value for n, value in enumerate(values)}
    result = shardflow.convert(save(STATE | extra, tmp_path / "model.pt"), out, tp=2)
    assert_same(read_ranks(result), reference.split(STATE, 2))
    assert {k.source: k.rule for k in result.key_map if not k.to} == dict.fromkeys(
        extra, "dropped: _extra_state"
    )


def test_select_then_drop_then_rename(tmp_path):
    source = save({"model": {"a": B}, "ema": {"a": A, "b": B}, "ema2": {"a": B}}, tmp_path / "m.pt")
    assert list(shardflow.load(source)) == ["a", "ema.a", "ema.b", "ema2.a"]
    assert_same(shardflow.load(source, select="ema", drop="b", rename=r"^(?=a)(.)=net.\1"), {"net.a": A})


def test_ranks_that_are_not_alike(tmp_path, out):
    ranks = reference.split(STATE, 2)
    del ranks[1]["model.norm.weight"]
    ranks[1]["model.output.weight"] = ranks[1]["model.output.weight"].float()
    assert refusal(save_ranks(ranks, tmp_path / "keys"), out).problems == [
        "model.norm.weight: missing from rank 1",
        "model.output.weight: bfloat16 [48, 48] on rank 0, but float32 [48, 48] on rank 1",
    ]
    ranks = reference.split(STATE, 2)
    ranks[1]["model.output.weight"] = ranks[1]["model.output.weight"][1:]
    shapes = save_ranks(ranks, tmp_path / "shapes")
    assert refusal(shapes, out, source_tp=2).problems == [
        "model.output.weight: bfloat16 [48, 48] on rank 0, but bfloat16 [47, 48] on rank 1"
    ]
    uneven = save_copies(tmp_path / "uneven", [{"w": torch.ones(3)}, {"w": torch.ones(2)}])
    with pytest.raises(shardflow.RequestError, match=r"but float32 \[2\] on rank 1"):
        shardflow.compare(uneven, uneven, split="w:0")


def test_all_broken_ranks_are_named_together(tmp_path, out):
    folder = save_ranks(reference.split(STATE, 4), tmp_path / "ranks")
    for rank in (1, 3):
        (folder / f"model_model_mp_{rank}.pt").write_bytes(b"")
    assert refusal(folder, out).problems == [
        f"model_model_mp_{rank}.pt: the file is empty. It may still be being written" for rank in (1, 3)
    ]
    (folder / "model_model_mp_2.pt").unlink()
    assert refusal(folder, out).problems[:2] == [
        "rank 2 is missing",
        "model_model_mp_1.pt: the file is empty. It may still be being written",
    ]


@pytest.mark.parametrize("manifest", [True, False])
def test_a_missing_last_rank(llama, tmp_path, out, manifest):
    shardflow.convert(llama, tmp_path / "ranks", tp=4)
    (tmp_path / "ranks" / "model-tp-3-of-4.safetensors").unlink()
    if not manifest:
        (tmp_path / "ranks" / "model.shardflow.json").unlink()
    assert refusal(tmp_path / "ranks", out).problems == ["rank 3 is missing"]


def test_swapped_files_of_a_release_are_not_merged(cosmos, tmp_path, out):
    shardflow.convert(cosmos, tmp_path / "ranks", tp=2)
    first, second = sorted((tmp_path / "ranks").glob("*_mp_*"))
    first.rename(tmp_path / "aside"), second.rename(first), (tmp_path / "aside").rename(second)
    assert "model_model_mp_0.pt: expected checksum" in str(refusal(tmp_path / "ranks", out))


def test_an_index_must_agree_with_its_parts(tmp_path, out):
    save({"a": A}, tmp_path / "m-00001-of-00002.safetensors")
    assert refusal(tmp_path, out).problems == ["m-00002-of-00002.safetensors is missing"]
    save({"b": B}, tmp_path / "m-00002-of-00002.safetensors")
    assert_same(shardflow.load(tmp_path), {"a": A, "b": B})
    index = tmp_path / "m.safetensors.index.json"
    save_json({"weight_map": dict.fromkeys("ab", "m-00001-of-00002.safetensors")}, index)
    assert "which does not hold it" in refusal(tmp_path, out).problems[0]
    save_json({"weight_map": {"a": "../elsewhere.safetensors"}}, index)
    assert "outside its folder" in str(refusal(tmp_path, out))


def test_a_folder_with_several_checkpoints_or_none(tmp_path, out):
    assert "holds no checkpoint" in str(refusal(tmp_path, out))
    save({"a": A}, tmp_path / "step-9.pt")
    save_ranks(reference.split(STATE, 2), tmp_path, "step-10")
    assert refusal(tmp_path, out).problems == ["step-10_model_mp_0.pt (2 ranks)", "step-9.pt"]
    assert "does not exist (did you mean step-9.pt?)" in str(refusal(tmp_path / "step-8.pt", out))


def test_too_little_disk(cosmos, out, monkeypatch):
    usage = shutil.disk_usage(cosmos)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    assert "too little disk: the release needs 1" in str(refusal(cosmos, out, tp=2))


@pytest.mark.parametrize("through_link", [False, True])
def test_the_source_is_never_replaced(cosmos, llama, tmp_path, through_link):
    for source, options in ((cosmos.parent, {"layout": "cosmos-te"}), (llama, {"tp": 2, "dtype": "float16"})):
        dest, before = source, snapshot(source)
        if through_link:
            (dest := tmp_path / f"link-to-{source.name}").symlink_to(source)
        with pytest.raises(shardflow.RequestError, match="is part of the source, which is never changed"):
            shardflow.convert(source, dest, overwrite=True, **options)
        assert snapshot(source) == before


def test_awkward_paths_and_urls(tmp_path):
    folder = tmp_path / "run [1] é*?.pt"
    source = save({"a": A}, folder / "my model::v1.5.bin")
    shardflow.convert(f"file://{source}", f"{folder}/out dir/")
    assert_same(shardflow.load(f"{folder}/out dir/"), {"a": A})
    assert json.loads((folder / "out dir" / "my model::v1.5.shardflow.json").read_text())["format"] == "torch"


def test_a_source_on_another_file_system(cosmos, out):
    fsspec.filesystem("memory").pipe_file("/another/model.pt", cosmos.read_bytes())
    assert_same(read_ranks(shardflow.convert("memory://another", out, tp=2)), reference.split(STATE, 2))


def test_load_refuses_what_it_cannot_honour(cosmos):
    with pytest.raises(shardflow.RequestError, match="no rank 2 at tp=2"):
        shardflow.load(cosmos, tp=2, rank=2)
    with pytest.raises(shardflow.RequestError, match="takes no require_finite"):
        shardflow.load(cosmos, require_finite=True)


def test_a_rule_cannot_contradict_how_the_source_was_split(tmp_path, out):
    shardflow.convert(
        save({"a": A, "b": B}, tmp_path / "m.pt"), tmp_path / "ranks", tp=2, split="a:0", replicate="b"
    )
    assert "a: its manifest says it was split on dim 0" in str(refusal(tmp_path / "ranks", out, split="a:1"))
    for options in ({"split": "a:-2"}, {"replicate": "*", "replicas": "first"}):
        assert_same(shardflow.load(tmp_path / "ranks", **options), {"a": A, "b": B})


def test_a_part_outside_the_count_is_not_passed_over(tmp_path, out):
    for number in range(3):
        save({str(number): A}, tmp_path / f"model-0000{number}-of-00002.safetensors")
    assert "whether model-00000-of-00002.safetensors belongs" in str(refusal(tmp_path, out))


def test_a_submodule_called_module_is_warned_of(tmp_path, out):
    result = shardflow.convert(save({"module.a": A, "encoder.module.b": B}, tmp_path / "m.pt"), out)
    assert result.warnings == (
        "took `module` for a wrapper in encoder.module.b; --no-default-remap keeps it",
    )


@pytest.mark.filterwarnings("ignore:optimizer.pt is training state")
def test_unrelated_files_beside_the_source(tmp_path):
    source = save({"a": A}, tmp_path / "optimizer.pt")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "config.json").write_text("{")
    for url in (source, tmp_path):
        assert_same(shardflow.load(url, source_layout="plain"), {"a": A})

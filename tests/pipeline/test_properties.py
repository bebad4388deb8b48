"""Any geometry, from any number of ranks to any other, against the in-memory reference."""

import itertools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from benchmarks import synthetic
from shardflow.index.boxes import flat_boxes
from shardflow.verifier.blocks import tiles
from shardflow.writer.evaluation import evenly_spaced
from tests.checkpoints import LLAMA, assert_same, llama_state, read_ranks, save, save_json
from tests.oracles import reference

TP = st.sampled_from([1, 2, 3, 4])
MEMORY = st.sampled_from([4096, 9001, 30_000, 200_000])
SUFFIX = {"torch": "pt", "safetensors": "safetensors"}
FORMAT = st.sampled_from(list(SUFFIX))
BACKEND = st.sampled_from(["cosmos", "cosmos-te"])


def write_source(folder, ranks, container, cosmos=False):
    for number, rank in enumerate(ranks):
        name = f"m-tp-{number}-of-{len(ranks)}" if len(ranks) > 1 else "m"
        if cosmos and container == "torch" and len(ranks) > 1:
            name = f"m_model_mp_{number}"
        save(rank, folder / f"{name}.{SUFFIX[container]}")  # torch keeps them as strided views
    return folder


def check(source, expected, data, **options):
    tp, dest = len(expected), source.parent / "out"
    result = shardflow.convert(
        source, dest, tp=tp, format=data.draw(FORMAT), memory=data.draw(MEMORY), **options
    )
    assert_same(read_ranks(result), expected)
    assert result.verification.bytes == sum(tensor.nbytes for rank in expected for tensor in rank.values())
    rank = data.draw(st.integers(0, tp - 1))
    assert_same(shardflow.load(source, tp=tp, rank=rank, memory=data.draw(MEMORY), **options), expected[rank])
    assert shardflow.verify(dest, against=source).comparison == result.verification


@settings(max_examples=80)
@given(st.data(), TP, TP, BACKEND, BACKEND, FORMAT)
def test_cosmos(tmp_path_factory, data, source_tp, tp, source_layout, layout, container):
    unit, small = math.lcm(source_tp, tp), st.integers(1, 3)
    model = {
        "dim": data.draw(st.integers(1, 20)),
        "n_layers": data.draw(st.integers(1, 2)),
        "n_kv_heads": unit,
        "n_heads": unit * data.draw(st.integers(1, 2)),
        "head_dim": 2 * data.draw(small),
        "ffn_hidden_size": unit * data.draw(small),
        "vocab_size": unit * data.draw(small),
        "embedding_rows": unit * data.draw(small),
        "context_dim": data.draw(st.sampled_from([None, 5])),
        "use_qk_normalization": data.draw(st.booleans()),
        "pytorch_rope_version": data.draw(st.sampled_from(["v1", "v2"])),
    }
    state, folder = synthetic.state_dict(model), tmp_path_factory.mktemp("cosmos")
    ranks = reference.cosmos_ranks(state, model, source_tp, source_layout)
    source = write_source(folder / "source", ranks, container, cosmos=True)
    params = save_json(model, folder / "params.json")
    check(source, reference.cosmos_ranks(state, model, tp, layout), data, layout=layout, model=params)


@settings(max_examples=60)
@given(st.data(), TP, TP, st.sampled_from(["llama", "mistral", "qwen2", "qwen3"]), FORMAT)
def test_hf(tmp_path_factory, data, source_tp, tp, family, container):
    unit = math.lcm(source_tp, tp)
    config = LLAMA | {
        "model_type": family,
        "num_hidden_layers": 1,
        "hidden_size": data.draw(st.integers(1, 20)),
        "num_key_value_heads": unit,
        "num_attention_heads": unit * data.draw(st.integers(1, 2)),
        "head_dim": data.draw(st.integers(1, 4)),
        "intermediate_size": unit * data.draw(st.integers(1, 3)),
        "vocab_size": data.draw(st.integers(1, 30)),
        "tie_word_embeddings": data.draw(st.booleans()),
        "attention_bias": family in ("llama", "qwen3") and data.draw(st.booleans()),
        "mlp_bias": family == "llama" and data.draw(st.booleans()),
    }
    dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64])
    state, cast = llama_state(config, data.draw(dtypes)), data.draw(st.none() | dtypes)
    source = write_source(
        tmp_path_factory.mktemp("hf") / "source", reference.split(state, source_tp), container
    )
    save_json(config, source / "config.json")
    expected = reference.split({key: tensor.to(cast or tensor.dtype) for key, tensor in state.items()}, tp)
    check(source, expected, data, dtype=cast, replicas=data.draw(st.sampled_from(["exact", "first", "mean"])))


def elements(box):
    return list(itertools.product(*(range(*side) for side in box)))


SHAPE = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@given(SHAPE, st.data())
def test_flat_boxes_cover_a_range_in_order(shape, data):
    everything = elements([(0, n) for n in shape])
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, len(everything))] * 2)))
    boxes = flat_boxes(shape, start, stop)
    assert [element for box in boxes for element in elements(box)] == everything[start:stop]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_evenly_spaced_runs_cover_all_and_never_go_backwards(rows):
    columns = list(zip(*rows, strict=True))
    runs = list(evenly_spaced(columns))
    assert [index for run in runs for index in run] == list(range(len(rows)))
    for run, column in itertools.product(runs, columns):
        steps = {column[index + 1] - column[index] for index in run[:-1]}
        assert len(steps) <= 1
        assert min(steps, default=0) >= 0


@given(SHAPE, st.integers(0, 40))
def test_tiles_cover_a_box_once_within_their_size(shape, most):
    box = tuple((2, 2 + n) for n in shape)
    cut = [elements(tile) for tile in tiles(box, most)]
    assert sorted(element for tile in cut for element in tile) == elements(box)
    assert max(map(len, cut)) <= max(1, most)

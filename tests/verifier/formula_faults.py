"""Faults in the code of each formula, and the requests that meet them."""

import torch

import shardflow
from tests.checkpoints import distinct, llama_state, save, save_json, save_llama
from tests.oracles import quantised, tiny_models
from tests.oracles.quantised import SCHEMES, save_quantised
from tests.oracles.tiny_configs import CONFIGS
from tests.verifier.faults import Fault

_ONE_LAYER = {"num_hidden_layers": 1}
_WIDE = quantised.CONFIG | _ONE_LAYER | {"hidden_size": 200, "intermediate_size": 328}


def _quantised(name):
    return lambda folder: {"source": save_quantised(folder, SCHEMES[name], **_ONE_LAYER), "dequantize": True}


def _stacked_scalars(folder):
    state = {key: tensor.bfloat16() for key, tensor in tiny_models.state("mixtral").items()}
    source = save_quantised(folder / "source", SCHEMES["modelopt"], state, CONFIGS["mixtral"])
    return {
        "source": shardflow.convert(source, folder / "stacked", layout="transformers").dest,
        "dequantize": True,
    }


def _averaged(folder):
    states = [
        {key: distinct(f"{n}{key}", tensor.shape) for key, tensor in llama_state().items()} for n in range(3)
    ]
    first, *others = (save_llama(folder / str(number), state) for number, state in enumerate(states))
    return {"source": first, "average_with": others, "average_weights": [3, 2, 2]}


def save_adapter(folder, shapes, **settings):
    save_json({"peft_type": "LORA", "r": 2, "lora_alpha": 3} | settings, folder / "adapter_config.json")
    state = {f"base_model.model.{key}": distinct(key, shape) for key, shape in shapes.items()}
    return save(state, folder / "adapter_model.safetensors").parent


def _dora(folder):
    query, embedding = "model.layers.0.self_attn.q_proj.lora_", "model.embed_tokens.lora_"
    shapes = {query + "A.weight": (2, 32), query + "B.weight": (32, 2), query + "magnitude_vector": (32,)}
    shapes |= {
        embedding + "embedding_A": (2, 99),
        embedding + "embedding_B": (32, 2),
        embedding + "magnitude_vector": (32,),
    }
    return {
        "source": save_llama(folder / "base", vocab_size=99),
        "adapter": save_adapter(folder / "adapter", shapes, use_dora=True),
    }


def _adapted_experts(folder):
    base, stem = tiny_models.folder(folder, "mixtral", stacked=True), "model.layers.0.mlp.experts.lora_"
    shapes = {stem + "A.weight": (8, 192), stem + "B.weight": (128, 8)}
    return {
        "source": base,
        "adapter": save_adapter(
            folder / "adapter", shapes, target_parameters=["layers.0.mlp.experts.down_proj"]
        ),
    }


def _plain(folder):
    state = llama_state(_WIDE, torch.bfloat16)
    state["model.layers.0.mlp.up_proj.weight"][0] = 0
    return {"source": save_llama(folder, state, **_WIDE)}


def _with(make, **options):
    return lambda folder: make(folder) | options


FORMULA_REQUESTS = {
    **{name: _quantised(name) for name in SCHEMES},
    "block fp8 in odd tiles": _with(_quantised("block fp8"), memory="500KiB"),
    "w4a16 in small windows": _with(_quantised("w4a16 asymmetric"), memory="96KiB"),
    "stacked scalars": _stacked_scalars,
    "average": _averaged,
    "dora": _dora,
    "dora in small windows": _with(_dora, memory="256KiB"),
    "adapted experts": _adapted_experts,
    "to blocks": _with(_plain, quantize="fp8-block"),
    "to blocks in small windows": _with(_plain, quantize="fp8-block", memory="4MiB"),
    "to channels": _with(_plain, quantize="fp8-channel"),
}
"""Each saves its inputs in a folder, and gives a recipe's fields."""

FORMULA_FAULTS = {
    "writer.dequantising": [
        Fault("divided by the scales", "block fp8", "torch.Tensor.mul_, values", "torch.Tensor.div_, values"),
        Fault("e4m3 with another bias", "block fp8", "mul_(1 << 8)", "mul_(1 << 7)"),
        Fault("e2m1 without its sign", "modelopt", "~0x71FF", "0x0E00"),
        Fault("e8m0 with another bias", "mxfp4", "(bits.int() << 23)", "(bits.int() + 1 << 23)"),
        Fault("int8 without its sign", "int8", "codes.view(torch.int8) if scheme", "codes if scheme"),
        Fault("the highest nibble first", "w4a16", "for place in places]", "for place in places[::-1]]"),
        Fault("AWQ's nibbles in order", "awq", "scheme.places or range", "range"),
        Fault("GPTQ's zeros without their 1", "gptq", ".float() + scheme.zero", ".float()"),
        Fault("no zero point", "w4a16", "values -= scheme.zero", "pass"),
        Fault("groups taken as consecutive", "gptq desc_act", "within.long()", "within.sort()[0].long()"),
        Fault("the global scale multiplies", "nvfp4", '("divisor", torch.div)', '("divisor", torch.mul)'),
        Fault(
            "a gate's scalar for its up too", "stacked scalars", "each[..., halves,", "each[..., halves * 0,"
        ),
        Fault("a cut word from its start", "w4a16 in small windows", "start % slot.grain[axis]", "0"),
    ],
    "writer.blockwise": [
        Fault(
            "blocks counted from the tile",
            "block fp8 in odd tiles",
            "torch.arange(top, bottom,",
            "torch.arange(top - top % height, bottom - top % height,",
        ),
        Fault("the partial block is skipped", "to blocks", "    if after:", "    if False:"),
        Fault("partial blocks at the start", "to blocks", "(0, spare) if axis", "(spare, 0) if axis"),
    ],
    "writer.formulas": [
        Fault(
            "equal weights",
            "average",
            "_weighted(values(term), weight)",
            "_weighted(values(term), weights[0])",
        ),
        Fault("summed in float32", "average", "wide.mul_(weight)", "wide.float().mul_(weight).double()"),
        Fault("no alpha", "adapted experts", "b.double() * tensor.scale", "b.double()"),
        Fault(
            "the product in float32", "adapted experts", "else b @ a", "else (b.float() @ a.float()).double()"
        ),
        Fault(
            "an expert's columns side by side",
            "adapted experts",
            "(-1, tensor.shape[0]))[...",
            "(tensor.shape[0], -1)).mT[...",
        ),
        Fault("no magnitudes", "dora", "matrix.mul_(values(magnitudes))", "matrix"),
        Fault(
            "rounded by way of bfloat16",
            "to blocks",
            ".to(torch.float8_e4m3fn)",
            ".bfloat16().to(torch.float8_e4m3fn)",
        ),
    ],
    "writer.block_values": [
        Fault("norms not rooted", "dora", "squares.sqrt()", "squares"),
        Fault("a norm of the last rows only", "dora in small windows", "found + own if", "own if"),
        Fault(
            "the largest of the last rows only",
            "to blocks in small windows",
            "torch.maximum(found, own)",
            "own",
        ),
        Fault("the largest positive value", "to channels", "bits & torch.iinfo(bits.dtype).max", "bits"),
        Fault("e4m3fnuz's range", "to channels", "[LARGEST_E4M3]", "[240.0]"),
        Fault("a scale of 1 for zeros", "to channels", "torch.finfo(dtype).eps", "1"),
    ],
    "planning.operand_boxes": [
        Fault("always the first expert's A", "adapted experts", "(first * rank, last * rank)", "(0, rank)"),
        Fault(
            "always the first magnitudes",
            "dora in small windows",
            "(box[tensor.axis],)",
            "((0, box[tensor.axis][1] - box[tensor.axis][0]),)",
        ),
    ],
    "planning.canonical": [
        Fault(
            "the source in place of the others",
            "average",
            "self._operands[operand].tree",
            "self._operands[0].tree",
        ),
    ],
    "planning.tiling": [
        Fault(
            "tiles in reverse",
            "to blocks in small windows",
            "range(0, length, step))",
            "range(0, length, step)[::-1])",
        ),
    ],
}

"""The releases that are put before each consumer."""

from dataclasses import dataclass

import shardflow
from tests.oracles import tiny_models
from tests.oracles.tiny_configs import TIED, UNTIED


@dataclass(frozen=True)
class Case:
    layout: str
    model: str
    tp: int = 1
    pp: int = 1
    option: str = ""

    def __str__(self):
        return "-".join(filter(None, [self.layout, self.option, self.model, f"tp{self.tp}", f"pp{self.pp}"]))

    def convert(self, models, dest, stacked=False, **options):
        source = tiny_models.folder(models, self.model, stacked)
        if self.option:
            options["layout_option"] = [self.option]
        shardflow.convert(source, dest, layout=self.layout, tp=self.tp, pp=self.pp, **options)
        return dest


def _cases(layout, models_by_mesh, option=""):
    return [Case(layout, model, *mesh, option) for mesh, models in models_by_mesh.items() for model in models]


VLLM = _cases(
    "vllm",
    {
        (1, 1): ["llama_tied", "qwen3_moe"],
        (2, 1): [*UNTIED, *TIED, "llama_biases", "mixtral_bfloat16", "qwen3_moe_dense_layer"],
        (4, 1): ["qwen2", "qwen3", "qwen3_moe"],
        (2, 2): [*UNTIED, *TIED],
        (1, 3): ["llama_5_layers", "qwen3_tied", "mixtral"],
    },
)
SGLANG = _cases(
    "sglang",
    {
        (1, 1): ["llama_tied", "qwen3_moe"],
        (2, 1): [*UNTIED, *TIED, "llama_attention_bias", "qwen3_attention_bias", "mixtral_bfloat16"],
        (3, 1): ["llama_6_heads"],
        (4, 1): ["qwen2", "qwen3", "qwen3_moe"],
        # SGLang cannot run a tied Llama or Mistral on several stages.
        (2, 2): [*UNTIED, "qwen2_tied", "qwen3_tied", "mixtral_tied", "qwen3_moe_tied"],
        (1, 3): ["llama_5_layers", "qwen3_tied", "mixtral"],
    },
)
SERVED = VLLM + SGLANG
# From a tied model with experts SGLang loads no head, so what it then saves is no oracle.
SAVED_BY_SERVER = VLLM + [case for case in SGLANG if case.model not in ("mixtral_tied", "qwen3_moe_tied")]
WITH_EXPERTS = [case for case in SERVED if case.model in ("mixtral", "qwen3_moe", "qwen3_moe_dense_layer")]

MEGATRON_MODELS = ["llama", "llama_tied", "llama_biases", "llama_scaled", "mistral", "qwen2", "qwen3"]
MEGATRON = _cases("megatron", dict.fromkeys([(1, 1), (2, 1), (4, 1), (2, 2)], MEGATRON_MODELS))
# Megatron loads these and saves them again as its `torch` ranks.
MEGATRON_RANKS = _cases("megatron", {(2, 2): ["llama_tied", "qwen2", "qwen3"]})

TORCHTITAN_MODELS = ["llama", "llama_tied", "llama_scaled", "qwen3", "qwen3_tied"]
TORCHTITAN = {
    version: _cases("torchtitan", {(1, 1): TORCHTITAN_MODELS, (2, 2): ["llama", "qwen3"]}, option)
    for version, option in {"0.2": "names=older", "0.3": "", "0.4": "names=fused"}.items()
}

META = _cases("meta", {(tp, 1): ["llama", "llama_tied", "llama_scaled", "mistral"] for tp in (1, 2)})


def _shows_something_new(case):
    """On one stage the families differ in their layers, and on several in where a tied table goes."""
    if (case.tp, case.pp) == (2, 2):
        return case.model in TIED or case.model in ("llama", "mixtral")
    return case.tp != 2 or case.model not in TIED


# The share of all these whose digests are kept, small enough for the ordinary tests.
DIGESTED = [
    *filter(_shows_something_new, SAVED_BY_SERVER),
    *(case for case in MEGATRON if case.pp == 2 or case.model == "qwen3"),
    *(case for cases in TORCHTITAN.values() for case in cases if case.model in TIED),
    *(case for case in META if case.tp == 2 or case.model == "llama"),
]

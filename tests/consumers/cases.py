"""The releases that are put before each consumer."""

from dataclasses import dataclass

import shardflow
from tests.oracles import tiny_models
from tests.oracles.tiny_configs import CONFIGS, FIRST_FAMILIES, LACKING, TIED, UNTIED


@dataclass(frozen=True)
class Case:
    layout: str
    model: str
    tp: int = 1
    pp: int = 1
    ep: int = 1
    option: str = ""
    format: str = ""

    def __str__(self):
        mesh = [f"tp{self.tp}", f"pp{self.pp}", f"ep{self.ep}" * (self.ep > 1)]
        return "-".join(filter(None, [self.layout, self.option, self.model, *mesh, self.format]))

    @property
    def mesh(self):
        return self.tp, self.pp, self.ep

    @property
    def family(self):
        return CONFIGS[self.model]["model_type"]

    def convert(self, models, dest, stacked=False, **options):
        source = tiny_models.folder(models, self.model, stacked)
        options |= {"layout_option": self.option.split(), "format": self.format or None}
        shardflow.convert(source, dest, layout=self.layout, tp=self.tp, pp=self.pp, ep=self.ep, **options)
        return dest


def _cases(layout, models_by_mesh, **fields):
    return [
        Case(layout, model, *mesh, **fields) for mesh, models in models_by_mesh.items() for model in models
    ]


def _without(models, *starts):
    return [model for model in models if not model.startswith(starts)]


LATER = [name for name, config in CONFIGS.items() if name == config["model_type"] not in FIRST_FAMILIES]
# Both servers refuse an untied Gemma 2, and SGLang any untied Gemma.
_USUAL = [f"{name}_tied" if name.startswith("gemma") else name for name in LATER]
_OTHER_TIE = [f"{name}_tied" for name in _without(LATER, "gemma")]
_EXPERTS = [
    "mixtral",
    "qwen3_moe",
    "qwen2_moe",
    "glm4_moe",
    "deepseek_v3",
    "gpt_oss",
    "qwen3_next",
    "qwen3_5_moe",
]
_VARIANTS = ["deepseek_v3_one_query_matrix", "deepseek_v3_yarn", "glm4_moe_plain_attention", "smollm3_biases"]
_VARIANTS += ["gemma2_biases", "olmo2_biases", "qwen2_5_vl_odd_tower", *LACKING]

VLLM = _cases(
    "vllm",
    {
        (1, 1): ["llama_tied", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3_tied"],
        (2, 1): [
            *(*UNTIED, *TIED, "llama_biases", "mixtral_bfloat16", "qwen3_moe_dense_layer"),
            *(*_USUAL, *_OTHER_TIE, *_VARIANTS, "gemma3", "granite_biases", "qwen2_moe_dense_layer"),
        ],
        (4, 1): ["qwen2", "qwen3", "qwen3_moe", *_without(_USUAL, "olmo", "gpt_oss")],
        (2, 2): [*UNTIED, *TIED, *_USUAL, *_OTHER_TIE],
        (1, 3): ["llama_5_layers", "qwen3_tied", "mixtral"],
        (2, 1, 2): _EXPERTS,
        (2, 2, 2): ["deepseek_v3", "gpt_oss"],
    },
)
_HAVE_STAGES = _without(
    _USUAL + _OTHER_TIE, "gemma", "olmo", "granite", "qwen3_next", "phi3_tied", "glm4_tied"
)
SGLANG = _cases(
    "sglang",
    {
        (1, 1): ["llama_tied", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3_tied"],
        (2, 1): [
            *(*UNTIED, *TIED, "llama_attention_bias", "qwen3_attention_bias", "mixtral_bfloat16"),
            *(*_USUAL, *_OTHER_TIE, *_VARIANTS),
        ],
        (3, 1): ["llama_6_heads"],
        (4, 1): ["qwen2", "qwen3", "qwen3_moe", *_without(_USUAL, "olmo", "smollm3")],
        # SGLang cannot run a tied Llama or Mistral on several stages.
        (2, 2): [*UNTIED, "qwen2_tied", "qwen3_tied", "mixtral_tied", "qwen3_moe_tied", *_HAVE_STAGES],
        (1, 3): ["llama_5_layers", "qwen3_tied", "mixtral"],
        (2, 1, 2): _EXPERTS,
        (2, 2, 2): ["deepseek_v3", "gpt_oss"],
    },
)
SERVED = VLLM + SGLANG


def _can_be_saved(case):
    """Where a server ignores a tie it loads no head from transformers' files, so what it then saves is no
    oracle. Nor can SGLang deal out the experts of gpt-oss as it loads those files."""
    ignores_the_tie = ["glm4_moe", "gpt_oss", "qwen3_next"]
    ignores_the_tie += ["deepseek_v3"] if case.layout == "vllm" or case.pp > 1 else []
    ignores_the_tie += ["mixtral", "qwen3_moe", "qwen2_moe"] if case.layout == "sglang" else []
    has_no_head = case.model.endswith("_tied") and case.family in ignores_the_tie
    cannot_deal = case.layout == "sglang" and case.model == "gpt_oss" and case.ep > 1
    return not (has_no_head or cannot_deal or case.model in LACKING)


SAVED_BY_SERVER = list(filter(_can_be_saved, SERVED))
WITH_EXPERTS = [case for case in SERVED if case.model in ("mixtral", "qwen3_moe", "qwen3_moe_dense_layer")]

MEGATRON_MODELS = ["llama", "llama_tied", "llama_biases", "llama_scaled", "mistral", "qwen2", "qwen3"]
MEGATRON = _cases("megatron", dict.fromkeys([(1, 1), (2, 1), (4, 1), (2, 2)], MEGATRON_MODELS))
# Megatron loads these and saves them again as its `torch` ranks.
MEGATRON_RANKS = _cases("megatron", {(2, 2): ["llama_tied", "qwen2", "qwen3"]})
MEGATRON_MOE_MODELS = ["mixtral", "qwen3_moe", "qwen3_moe_dense_layer", "deepseek_v3"]
_MORE_MOE = ["mixtral_tied", "qwen3_moe_unnormalised", "deepseek_v3_one_query_matrix", "deepseek_v3_yarn"]
MEGATRON_SPECS = [
    case
    for form in ("dcp", "torch")
    for spec in ("transformer_engine", "local")
    for case in _cases(
        "megatron",
        {
            (1, 1): [*MEGATRON_MOE_MODELS, *_MORE_MOE, "llama"],
            (2, 2): ["llama_tied", "qwen2", "qwen3", "deepseek_v3_tied"],
            (2, 1, 2): MEGATRON_MOE_MODELS,
            (1, 2, 2): MEGATRON_MOE_MODELS,
        },
        option=f"spec={spec}",
        format=form,
    )
]

TORCHTITAN_MODELS = ["llama", "llama_tied", "llama_scaled", "qwen3", "qwen3_tied"]
TORCHTITAN_MOE_MODELS = [
    "qwen3_moe",
    "deepseek_v3",
    "deepseek_v3_one_query_matrix",
    "deepseek_v3_yarn",
    "gpt_oss",
]
TORCHTITAN = {
    version: _cases(
        "torchtitan",
        {
            (1, 1): [*TORCHTITAN_MODELS, *_without(TORCHTITAN_MOE_MODELS, *lacks), "qwen3_moe_tied"],
            (2, 2): ["llama", "qwen3", "qwen3_moe", "deepseek_v3"],
        },
        option=option,
    )
    for version, option, lacks in [
        ("0.2", "names=older", []),
        ("0.3", "", []),
        ("0.4", "names=fused", ["gpt_oss"]),
    ]
}

META = _cases("meta", {(tp, 1): ["llama", "llama_tied", "llama_scaled", "mistral"] for tp in (1, 2)})


def _shows_something_new(case):
    """On one stage the families differ in their layers, and on several in where a tied table goes."""
    if case.family not in FIRST_FAMILIES:
        is_staged = case.pp == 2 and case.model in ("gemma2_tied", "qwen3_vl_tied")
        return is_staged or (case.mesh[:2] == (2, 1) and case.model in _USUAL)
    if (case.tp, case.pp) == (2, 2):
        return case.model in TIED or case.model in ("llama", "mixtral")
    return case.tp != 2 or case.model not in TIED


# The share of all these whose digests are kept, small enough for the ordinary tests.
DIGESTED = [
    *filter(_shows_something_new, SAVED_BY_SERVER),
    *(case for case in MEGATRON if case.pp == 2 or case.model == "qwen3"),
    *(case for case in MEGATRON_SPECS if case.mesh == (2, 1, 2) and case.model in ("mixtral", "deepseek_v3")),
    *(case for case in MEGATRON_SPECS if case.mesh == (1, 2, 2) and case.model == "qwen3_moe_dense_layer"),
    *(
        case
        for cases in TORCHTITAN.values()
        for case in cases
        if case.model in TIED or (case.model in ("deepseek_v3", "gpt_oss") and case.tp == 1)
    ),
    *(case for case in META if case.tp == 2 or case.model == "llama"),
]

"""peft's adapter_config.json. A setting that is not understood is refused by name."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from shardflow.errors import RequestError
from shardflow.models.configs import Config, Size
from shardflow.wording import field_faults, one_line

_NO_EFFECT_ON_A_MERGE = """
    auto_mapping base_model_name_or_path revision task_type inference_mode runtime_config layers_pattern
    lora_dropout bias lora_bias megatron_core qalora_group_size eva_config velora_config loftq_config
    corda_config astra_config lora_ga_config
""".split()  # noqa: SIM905
"""The adapter's tensors show what these chose, or they mean something only together with another setting."""
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""Those that leave the base model as it is."""
_WHY_NOT = {
    "alora_invocation_tokens": "an activated LoRA applies to only some tokens, so it cannot be merged",
    "arrow_config": "Arrow chooses between adapters for each token, so it cannot be merged",
    "use_qalora": "QALoRA pools its inputs, so it cannot be merged",
    "layer_replication": "it repeats layers of the base model",
    "kasa_config": "KaSA changes the base model before it trains",
}


def _pattern(text: str) -> str:
    try:
        re.compile(rf"(.*\.)?({text})")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


_Pattern = Annotated[str, AfterValidator(_pattern)]
_Alpha = Annotated[float, Field(strict=True, allow_inf_nan=False)]


class LoraSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    peft_type: Literal["LORA"]
    r: Size
    lora_alpha: _Alpha
    use_rslora: bool | None = None
    use_dora: bool | None = None
    fan_in_fan_out: bool | None = None
    rank_pattern: dict[_Pattern, Size] | None = None
    alpha_pattern: dict[_Pattern, _Alpha] | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    ensure_weight_tying: bool | None = None
    peft_version: str | None = None
    target_modules: object = None
    exclude_modules: object = None
    layers_to_transform: object = None

    def rank_of(self, name: str) -> int:
        """Of a module, or of a parameter that is targeted by its own name."""
        return next((rank for key, rank in (self.rank_pattern or {}).items() if _ends(name, key)), self.r)

    def scale_of(self, name: str) -> float:
        alphas, rank = self.alpha_pattern or {}, self.rank_of(name)
        alpha = next((alpha for key, alpha in alphas.items() if _ends(name, key)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, key: str) -> bool:
        return any(key == name or key.endswith(f".{name}") for name in self.target_parameters or ())

    def copied_module(self, key: str) -> str | None:
        """The outermost of `modules_to_save` that a tensor may lie in. Older peft matches any ending."""
        steps = key.split(".")
        modules = (".".join(steps[:depth]) for depth in range(1, len(steps)))
        return next((each for each in modules if each.endswith(tuple(self.modules_to_save or ()))), None)

    def always_copies(self, key: str) -> bool:
        """Whether every version of peft saves this tensor, since whole steps of its name are listed."""
        return any(f".{name}." in f".{key}" for name in self.modules_to_save or ())

    def targets_every_layer(self, module: str) -> bool:
        """Whether a module is targeted by a rule that makes no exception."""
        if self.layers_to_transform not in (None, []) or self.exclude_modules:
            return False
        names = self.target_modules if isinstance(self.target_modules, list) else []
        return any(f".{module}".endswith(f".{name}") for name in names)

    @property
    def has_old_experts(self) -> bool:
        """Before 0.19, peft took the rows of every stack of experts for its inputs."""
        version = re.match(r"([0-9]{1,6})\.([0-9]{1,6})", self.peft_version or "")
        return version is None or (int(version[1]), int(version[2])) < (0, 19)


def _ends(name: str, pattern: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", name) is not None


def lora_settings(config: Config, url: str) -> LoraSettings:
    problems = list(_unknown_settings(config)) if config.get("peft_type") == "LORA" else []
    try:
        settings = LoraSettings.model_validate(config)
    except ValidationError as error:
        kind = [f"peft_type: only LORA is merged, found {one_line(repr(config.get('peft_type')), 60)}"]
        problems += field_faults(error.errors(), ()) if config.get("peft_type") == "LORA" else kind
    if problems:
        raise RequestError(f"cannot merge the adapter of {url}", problems)
    return settings


def _unknown_settings(config: Config) -> Iterator[str]:
    """A newer peft writes all its settings, also those that are off. Only one that is on can matter."""
    for name, value in config.items():
        shown = f"{one_line(name, 60)} is {one_line(repr(value), 60)}"
        if name == "init_lora_weights":
            if (value.lower() if isinstance(value, str) else value) not in _INITIALISATIONS:
                yield f"{shown}: that may change the base model. Have peft convert it to a plain LoRA"
        elif name not in LoraSettings.model_fields and name not in _NO_EFFECT_ON_A_MERGE and value:
            yield f"{shown}: {_WHY_NOT.get(name, 'shardflow does not know what that does to a merge')}"

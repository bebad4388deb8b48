"""Where two configs describe other models. Any setting counts, unless it is known to be harmless."""

import contextlib
import re
from collections.abc import Iterator

from shardflow.models.configs import Config
from shardflow.models.skeleton import UnknownModelError
from shardflow.wording import one_line

_HARMLESS = re.compile(
    r"_.*|.*(version|dtype|_token_id|implementation|_loss_coef|_loss_alpha|jitter_noise)"
    r"|.*(dropout|pdrop|layerdrop|drop_path).*|initializer_.*|init_std|output_\w+s|return_dict|use_cache"
    r"|architectures|auto_map|quantization_config|gradient_checkpointing|pretraining_tp|problem_type|label2id"
    r"|task_specific_params|max_position_embeddings|vocab_size|num_hidden_layers"
)
"""The tensors themselves show the last two, and in better words."""


def differences(source: Config, other: Config) -> list[str]:
    """Only unequal configs are put before transformers, which fills in defaults and updates old fields."""
    if dict(_settings(source)) == dict(_settings(other)):
        return []
    from shardflow.models.transformers_models import completed_config

    with contextlib.suppress(UnknownModelError):
        source, other = completed_config(source), completed_config(other)
    ours, theirs = dict(_settings(source)), dict(_settings(other))
    return [
        f"{name}: {one_line(str(theirs[name]), 60)}, against the source's {one_line(str(ours[name]), 60)}"
        for name in ours
        if name in theirs and ours[name] != theirs[name]
    ]


def _settings(config: Config, prefix: str = "") -> Iterator[tuple[str, object]]:
    """With those of the configs inside it. Any other dict, as of rotary settings, counts as a whole."""
    for name, value in config.items():
        if isinstance(value, dict) and name.endswith("config") and not _HARMLESS.fullmatch(name):
            yield from _settings(value, f"{prefix}{name}.")
        elif not _HARMLESS.fullmatch(name):
            yield prefix + name, value

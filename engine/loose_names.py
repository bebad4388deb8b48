"""What can be made of file names that follow no layout."""

from __future__ import annotations

import re
from collections.abc import Iterable

_STATE = re.compile(
    r"(?i)(^|[-_.])(optim|optimizers?|schedulers?|scaler|rng|random_states|extra_state|training_args|dataloader)"
    r"($|[-_.0-9])|^data$"
)
_RANK = re.compile(
    r"(?i)[-_.]?(?<![a-z])(?:(?:mp_|tp_?|pp_?)?rank|shard|consolidated)[-_.]?([0-9]{1,6})(?:[-_]of[-_][0-9]+)?"
)
_LAST_NUMBER = re.compile(r"[-_.]?([0-9]{1,6})(?:[-_]of[-_][0-9]+)?(?=[^0-9]*$)")


def is_state_file(stem: str) -> bool:
    """Megatron's model_optim_rng.pt holds the weights too."""
    return _STATE.search(stem) is not None and not stem.startswith("model_optim_rng")


def is_rank_name(name: str) -> bool:
    return _RANK.search(name) is not None


def is_rank_folder(name: str) -> bool:
    return name.startswith("mp_rank_") or _RANK.fullmatch(name) is not None


def numbered_siblings(file: str, files: Iterable[str]) -> tuple[str, dict[int, str]] | None:
    """The stem that the files share, and each by its number: the one after `rank`, or else the last."""
    if (match := _RANK.search(file) or _LAST_NUMBER.search(file)) is None:
        return None
    pattern = re.compile(re.escape(file[: match.start(1)]) + "([0-9]{1,6})" + re.escape(file[match.end(1) :]))
    members = {int(found[1]): found[0] for found in map(pattern.fullmatch, files) if found}
    stem = re.sub(r"\.[A-Za-z]+$", "", file[: match.start()] + file[match.end() :]).strip("-_.")
    return stem or "model", members

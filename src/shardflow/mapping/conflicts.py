"""Where two descriptions of one model differ in what no shape would show."""

import math

from shardflow.models.configs import Config, rotary, with_defaults, yarn_settings
from shardflow.models.model import Model


def head_conflicts(given: Model, own: Model) -> list[str]:
    return [
        f"{noun}: {getattr(given, name)}, against {getattr(own, name)}"
        for name, noun in (("heads", "heads"), ("kv_heads", "KV heads"), ("head_dim", "the size of a head"))
        if getattr(given, name) != getattr(own, name)
    ]


def setting_conflicts(config: Config, stated: Config) -> list[str]:
    """`stated` is as in `Settings`. A config may add a scaling, and keep some padding as vocabulary."""
    config = with_defaults(config)
    theta, scaling = rotary(config)
    given = {
        "rope_theta": theta,
        "rms_norm_eps": config["rms_norm_eps"],
        "rope_type": scaling.get("rope_type", "default"),
        "factor": scaling.get("factor"),
        "vocab_size": config["vocab_size"],
    } | yarn_settings(scaling)
    given |= {name: config[name] or False for name in stated if name in config and name not in given}

    def agrees(name: str) -> bool:
        ours, theirs = given[name], stated[name]
        if not isinstance(ours, int | float) or isinstance(theirs, str):
            return bool(ours == theirs)
        return bool(ours >= theirs if name == "vocab_size" else math.isclose(ours, theirs, rel_tol=1e-6))

    return [
        f"{name}: {given[name]}, against {stated[name]}"
        for name in given
        if stated.get(name) is not None and not agrees(name)
    ]

"""The small files of a release: sidecars, the config, and what the layout's consumer needs beside them."""

import copy
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardflow.layouts.layout import Layout
from shardflow.layouts.settings import SidecarFiles
from shardflow.layouts.table import Form
from shardflow.mapping.identity import Identity
from shardflow.models.configs import Config, as_json, parse_json, with_dtype
from shardflow.source.sidecars import CONFIG, Description


def consumer_files(identity: Identity, layout: Layout, form: Form) -> SidecarFiles:
    """What the layout adds to the source's sidecars. Its own settings are copied where the layout stays."""
    description, model, sidecars = identity.description, identity.model, layout.sidecars
    if sidecars is None:
        return SidecarFiles()
    settings = description.settings_files
    copied = {
        name: file.data for name, file in settings.items() if name in sidecars.settings_files and file.data
    }
    if copied and layout is identity.layout:
        return SidecarFiles(copied)
    config, translated = description.config, description.translated
    if config is None or (translated and translated.gaps):
        gaps = [f"{translated.origin}: {gap}" for gap in translated.gaps] if translated else []
        needed = f"{layout.name} needs the model's config.json; give it with --model"
        return SidecarFiles(problems=[*gaps, needed] if sidecars.needs_config else [])
    if model is None or not layout.holds(model.family):
        # Quantised weights are only copied, which will do unless more files would have to lead to them.
        is_only_copied = identity.quantised and not layout.naming.pointer
        can_copy = is_only_copied or not layout.detection.needs_description
        return SidecarFiles(problems=[] if can_copy or layout is not identity.layout else [identity.obstacle])
    own, resolved = sidecars.make_files(model, config, form), layout.resolve(model, form)
    own = SidecarFiles(own.files, [*own.problems, *resolved.refusals], [*own.warnings, *resolved.warnings])
    amended = _amended(config, resolved.config)
    if translated is None and amended == config:
        return own
    warnings = [*(translated.warnings if translated else ()), *own.warnings]
    warnings += [
        f"config.json is published without {name}, for {layout.name}" for name in config.keys() - amended
    ]
    return replace(own, files={CONFIG: as_json(amended), **own.files}, warnings=warnings)


def _amended(config: Config, changes: Iterable[tuple[str, object]]) -> dict[str, Any]:
    amended = copy.deepcopy(dict(config))
    for path, value in changes:
        outer, _, name = path.rpartition(".")
        if isinstance(part := amended.get(outer) if outer else amended, dict):
            if value is None:
                part.pop(name, None)
            else:
                part[name] = value
    return amended


def sidecar_files(description: Description, own: SidecarFiles, dtype: str | None) -> dict[str, bytes]:
    """Copied as they are, unless the config must follow a cast or transformers could not read it."""
    files = {name: sidecar.data for name, sidecar in description.sidecars.items()} | dict(own.files)
    if description.config is not None and CONFIG in files:
        config = parse_json(files[CONFIG], description.origin)
        updated = with_dtype(config, dtype) if dtype else dict(config)
        updated.pop("transformers_weights", None)  # it would name the source's file
        if updated != config or json.detect_encoding(files[CONFIG]) != "utf-8":
            files[CONFIG] = as_json(updated)
    return files

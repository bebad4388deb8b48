"""A trainer's folder, whose own files are only its state. The model lies in a folder inside, if anywhere."""

import re

from shardflow.errors import NoWeightsError, RequestError
from shardflow.source.candidates import Candidate
from shardflow.storage.folder import Folder, is_hidden
from shardflow.wording import some

MODEL_FOLDER = "model"
"""Where Cosmos-Predict2.5 and other trainers put the weights, beside optim/ and scheduler/."""
_FSDP_FOLDER = re.compile(r"pytorch_model_fsdp_[0-9]+")
"""Where accelerate, and so transformers' Trainer, puts the DCP of each model."""


def fsdp_folders(folder: Folder) -> list[str]:
    return sorted(filter(_FSDP_FOLDER.fullmatch, folder.children()))


def around_fsdp_folder(url: str) -> str:
    """The trainer's folder, which also holds the optimizer's DCP. Any other URL is left as it is."""
    match = re.fullmatch(rf"(.*/)?{_FSDP_FOLDER.pattern}(/|/\.metadata)?", url, re.S)
    return (match[1] or ".") if match else url


def weights_folder(folder: Folder, state: list[Candidate]) -> str | None:
    """`state` is all that the folder itself holds. None leaves the choice to its files."""
    children = folder.children()
    models = [name for name in children if name == MODEL_FOLDER]
    if state or not models:
        models += filter(_FSDP_FOLDER.fullmatch, children)
    if len(models) > 1:
        names = sorted(f"{name}/" for name in models)
        raise RequestError(f"{folder.url} holds {len(models)} checkpoints", names, "Name one of them.")
    if models:
        return models[0]
    # An optimizer may have a folder to itself, and has tensors that are worth converting or comparing.
    if not state or (len(state) == 1 and state[0].name.startswith("optim")):
        return None
    inner = sorted(name for name in children if not is_hidden(name))
    raise NoWeightsError(
        f"{folder.url} holds only training state, and no model: {some(c.label for c in state)}",
        advice="Name a file to read it anyway."
        + (f" Or name a folder in it: {some(inner)}." if inner else ""),
    )

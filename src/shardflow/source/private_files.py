"""What may not leave a model's folder, told by its name or by its first bytes."""

import re
from enum import StrEnum

from shardflow.schema.manifest import SUFFIX
from shardflow.source.candidates import is_trainer_state, is_weights_name
from shardflow.source.credentials import holds_a_credential
from shardflow.source.sidecars import is_sidecar
from shardflow.storage.folder import is_hidden

SCANNED_BYTES = 1 << 20


class Withheld(StrEnum):
    """Why a file stays behind."""

    WEIGHTS = "other weights or archives"
    CHECKPOINT = "other checkpoints or releases"
    STATE = "training state or pickles"
    CHECKSUMS = "checksums of the source"
    LOGS = "logs"
    HIDDEN = "hidden"
    CREDENTIAL = "like a credential"
    LINK = "links that lead outside, or no plain files"
    LARGE = "too large"
    UNREADABLE = "unreadable"
    ODD_NAME = "names that a release cannot hold"
    DESTINATION = "the destination"
    OTHER_LAYOUT = "of no use in this layout"
    QUANTISER = "of no use after --dequantize"
    REPLACED = "the release has its own"
    NEIGHBOUR = "beside a file that was named by itself"


_CREDENTIAL_NAME = (
    r"(.*[-_. ])?(token|secrets?|credentials?|creds|passw(or)?ds?|(api|access|private)[-_]?keys?|auth"
    r"|cookies?|netrc|s3cfg|kubeconfig|service[-_]?account|rclone)([-_. ].*)?"
    r"|id_(rsa|dsa|ecdsa|ed25519).*|keys?(\.\w+)?|.*key\.txt|env(\..*)?"
    r"|.*\.(pem|key|p12|pfx|jks|ppk|keytab|kdbx|env|ovpn)"
)
_FILES = {
    Withheld.CREDENTIAL: _CREDENTIAL_NAME,
    Withheld.STATE: r"trainer_state\.json|latest(_universal)?|zero_to_fp32\.py|optim(izer)?\..*"
    r"|.*\.(pkl|pickle|joblib|dill|pyc)",
    Withheld.WEIGHTS: r".*\.(safetensors|pt|pth|bin|ckpt|h5|keras|msgpack|onnx|onnx_data|ot|gguf"
    r"|ggml|tflite|pb|npz|mlmodel|nemo|distcp|jit|engine|pte|zip|tar|tgz|7z)(\..*)?",
    Withheld.CHECKSUMS: r".*\.(md5|sha\d+|chk|crc|sig)|(md5|sha\d+|check)sums?(\.\w+)?",
    Withheld.LOGS: r".*\.(log|out|err|wandb)(\.\d+)?|events\.out\.tfevents.*|.*\.[oe]\d+|std(out|err).*"
    r"|wandb-.*|(.*[-_])?log(s|ging)?([-_.].*)?",
}
_FOLDERS = {
    Withheld.CREDENTIAL: _CREDENTIAL_NAME,
    Withheld.STATE: r"__pycache__|optim(izer)?s?",
    Withheld.WEIGHTS: r".*\.(mlpackage|mlmodelc)",
    Withheld.CHECKPOINT: r"(tmp[-_])?(checkpoints?|ckpts?)([-_].*)?|(global_)?(step|iter|epoch)[-_]?\d+",
    Withheld.LOGS: r"wandb|runs|(.*[-_])?logs?|tensorboard|tb|mlruns|mlartifacts|swanlog|neptune"
    r"|comet|aim|clearml|dvclive|trackio",
}
_BACKUP = re.compile(r"(~|\.(bak|old|orig|backup))+$")
_WEIGHTS_CONTENT = re.compile(
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY|PK\x03\x04|GGUF|\x89HDF|.{4}\0{4}\{|.{257}ustar",
    re.DOTALL,
)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def _by_name(name: str, patterns: dict[Withheld, str]) -> Withheld | None:
    if is_hidden(name):
        return Withheld.HIDDEN
    if not name.isprintable() or "\\" in name:
        return Withheld.ODD_NAME
    return next(
        (why for why, pattern in patterns.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None
    )


def withheld_file(name: str) -> Withheld | None:
    if is_trainer_state(name):
        return Withheld.STATE
    if name.endswith(SUFFIX):
        return Withheld.CHECKPOINT
    return None if is_sidecar(name) and not is_hidden(name) else _by_name(_BACKUP.sub("", name), _FILES)


def withheld_folder(name: str) -> Withheld | None:
    return _by_name(name, _FOLDERS)


def withheld_path(path: str) -> Withheld | None:
    *folders, name = path.split("/")
    return next(filter(None, [*map(withheld_folder, folders), withheld_file(name)]), None)


def marks_a_checkpoint(name: str) -> bool:
    """The rest of such a file's folder describes it, and so is of no use without it."""
    return is_weights_name(name) or name.endswith((SUFFIX, ".distcp", ".onnx", ".gguf", ".h5", ".pb"))


def withheld_content(head: bytes) -> Withheld | None:
    if _WEIGHTS_CONTENT.match(head):
        return Withheld.WEIGHTS
    if _PICKLE.match(head):
        return Withheld.STATE
    return Withheld.CREDENTIAL if holds_a_credential(head) else None

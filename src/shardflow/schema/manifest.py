"""NAME.shardflow.json: what a release holds, where it came from, and what was verified."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from shardflow.errors import RequestError
from shardflow.layouts.declaration import Declaration
from shardflow.models.configs import parse_json
from shardflow.models.family import Family
from shardflow.models.model import Model
from shardflow.storage.folder import Folder, is_inner_path

FORMAT_VERSION = 1
SUFFIX = ".shardflow.json"


def _inner_path(name: str) -> str:
    if not is_inner_path(name):
        raise ValueError("a file's name must not lead out of the folder")
    return name


class Record(BaseModel):
    """Unknown fields are ignored, so that a later version may add some without a new format version."""

    model_config = ConfigDict(frozen=True)


class FileRecord(Record):
    name: Annotated[str, AfterValidator(_inner_path)]
    size: int
    role: Literal["weights", "index", "sidecar", "placeholder", "companion"]
    rank: int | None = None
    """Counted on through the stages."""
    checksum: str | None = None
    """`algorithm:hex`. Absent only in a dry run."""
    kept: bool = False
    """It lay there already, so it was not written and is never retired."""


class KeyRecord(Record):
    source: str
    to: tuple[str, ...] = ()
    """Empty for an entry that was left out."""
    rule: str


class SourceFile(Record):
    name: str
    size: int
    identity: str


class SourceRecord(Record):
    url: str
    format: str
    layout: str
    tp: int
    pp: int = 1
    ep: int = 1
    """Only where expert parallelism added ranks."""
    files: tuple[SourceFile, ...]
    quantisation: dict[str, Any] | None = None
    """Its `quantization_config`, where the weights were read by that."""


class InputRecord(Record):
    """What was read beside the source's weights."""

    role: Literal["averaged", "adapter", "training state"]
    url: str
    files: tuple[SourceFile, ...]
    """An adapter's config is the first."""


class Mesh(Record):
    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    """In `megatron` these multiply the others. Elsewhere they are the ranks of `tp` again."""


class ConfigCheck(Record):
    """Whether the keys and shapes are those of the model that the config describes."""

    verdict: Literal["fits", "does not fit", "not checked against a config"]
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict}: {self.detail}"


class StoreCheck(Record):
    """How it is known that the store holds the weights as they were verified."""

    method: str
    detail: str


class Findings(Record):
    """What a comparison with the source covered. Only a clean one is ever recorded."""

    tensors: int
    bytes: int
    """Of tensor data in the release, replicas and padding included."""
    non_finite: dict[str, int] = {}
    """NaNs and infinities by key."""
    differing_replicas: tuple[str, ...] = ()
    """Keys whose copies differed in the source, and which --replicas settled."""
    cast: str | None = None
    """The dtype that the source was cast to for the comparison."""
    averaged: bool = False
    """The differing copies were compared with their mean."""
    underflow: dict[str, float] = {}
    """By key, the share of a tensor's values that the cast turned to zero, where that is notable."""
    formulas: tuple[str, ...] = ()
    """What was done to the source's values, in order and in words. Each was computed again."""
    has_products: bool = False
    """Some values rest on a matrix product, and so were compared up to its rounding in float64."""
    quantisation_error: dict[str, float] = {}
    """By key and worst first, the norm of what --quantize changed over the norm of the matrix."""


class Manifest(Record):
    format_version: int
    shardflow_version: str
    name: str
    created: str
    fingerprint: str
    source: SourceRecord
    recipe: dict[str, Any]
    layout: str
    layout_was_named: bool | None = None
    """Naming `hf` asks for the names that `save_pretrained` writes. None in a release from before it did."""
    variant: dict[str, str] = {}
    """The layout's options: those that were given, and those kept from the source."""
    declaration: Declaration | None = None
    """The rules of a layout file."""
    format: str
    mesh: Mesh
    model: Model | None
    family: Family | None = None
    """The table that was derived from transformers, so that reading the release needs none."""
    stated_model: str | None = None
    """A digest of what --model supplied, or empty without it. None where that was not recorded."""
    splits: dict[str, int | None]
    """How each key without a place in the layout's table was split; null where it was copied."""
    files: tuple[FileRecord, ...]
    key_map: tuple[KeyRecord, ...]
    verification: Findings
    config_check: ConfigCheck | None = None
    """None in a release from before there was one."""
    own_keys: tuple[str, ...] = ()
    """Those that the default remap left, because the model calls them so."""
    spared: dict[str, str] = {}
    """Why, for each key that the cast passed over without being told to."""
    store_check: StoreCheck | None = None
    """None in a release from before it was recorded."""
    inputs: tuple[InputRecord, ...] = ()
    source_modified: float | None = None
    """When the source's weights last changed, in seconds since 1970. None where that was not recorded."""

    @model_validator(mode="before")
    @classmethod
    def _states_its_cast(cls, fields: Any) -> Any:
        """In an older manifest, only the recipe tells that values were changed."""
        match fields:
            case {"verification": dict(found), "recipe": dict(recipe)} if "cast" not in found:
                averaged = recipe.get("replicas") == "mean" and bool(found.get("differing_replicas"))
                return fields | {"verification": found | {"cast": recipe.get("dtype"), "averaged": averaged}}
        return fields

    @model_validator(mode="after")
    def _has_every_rank(self) -> Self:
        ranks = {file.rank for file in self.weights()}
        mesh = self.mesh
        sizes = (mesh.tp * mesh.pp, mesh.tp * mesh.pp * mesh.ep)
        complete = len(ranks) in sizes and ranks == set(range(len(ranks)))
        if not ranks or not (complete or self.format == "dcp"):  # there, a rank with no chunk has no file
            raise ValueError(f"its files do not make up {self.mesh.tp * self.mesh.pp} ranks")
        return self

    @model_validator(mode="after")
    def _has_a_plausible_model(self) -> Self:
        if self.model is not None and not self.model.is_plausible:
            raise ValueError("its model has sizes that none can have")
        return self

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    def weights(self) -> list[FileRecord]:
        return [file for file in self.files if file.role == "weights"]


def read_manifest(folder: Folder, name: str) -> Manifest:
    url = folder.url_of(name)
    document = parse_json(folder.open(name).read(), url)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RequestError(f"{url} has format version {version}. Upgrade shardflow to read it")
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, fault['loc'])) or 'files'}: {fault['msg']}" for fault in error.errors()
        ]
        raise RequestError(f"{url} is not a valid manifest", problems) from None


def manifest_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(SUFFIX) and not name.startswith("."))

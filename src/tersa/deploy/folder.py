"""The saved folder's format: its manifest, and reading files against it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from tersa.deploy.migrate import current_fields
from tersa.errors import TersaError, first_line
from tersa.graph.files import ONNX, ONNX_DATA, Files
from tersa.models.any_spec import AnySpec
from tersa.models.checked import first_problem
from tersa.models.network_spec import NetworkSpec
from tersa.models.runtime import Precision
from tersa.models.spec import Spec
from tersa.models.traced_spec import TracedSpec
from tersa.targets import DEFAULT_TARGET

FORMAT_VERSION = 16
MANIFEST, WEIGHTS = "tersa.json", "model.safetensors"
CARD = "README.md"
EXPORT_KEY = "tersa_export"  # in a config.json that only stands in for those libraries
CONFIG, PROCESSOR_CONFIG = "config.json", "preprocessor_config.json"  # for the libraries of Hugging Face
EDITABLE = CARD, CONFIG, PROCESSOR_CONFIG
MAX_MANIFEST_BYTES = 50_000_000

SPECS: dict[str, type[AnySpec]] = {"backbone": NetworkSpec, "traced": TracedSpec}  # by a key that only each has


class Origin(BaseModel, frozen=True):
    """The model that `speedup` was given. The folder may be published, so it has names and no paths."""

    name: str
    place: Literal["hub", "folder", "file", "memory"]
    weights: str | None = None  # the name of the user's checkpoint
    classes: bool = False  # whether the user gave them
    image_size: PositiveInt | None = None
    output_name: str | None = None
    scores: Literal["logits", "probabilities"] | None = None  # if the user said which
    reduced_decoding: bool = False  # whether that is a part of its own preprocessing, as after `train`
    sha256: str  # of its weights
    probe: list[float]  # sums of its outputs on fixed pixels


class Manifest(BaseModel):
    """In the file, the spec's fields stand beside the others."""

    format_version: PositiveInt = Field(le=FORMAT_VERSION, strict=True)
    target: str = DEFAULT_TARGET
    precision: Precision  # of the model that was verified
    batch: PositiveInt  # that it was tuned for
    sha256: dict[str, str]
    files: list[str] = []
    editable: dict[str, str] = {}
    original: Origin | None = None
    mixes_batch: bool = False  # whether one int8 scale serves a whole batch, so that it must be given single images
    spec: AnySpec


def is_saved(path: Path) -> bool:
    """Whether a folder is ours, even a damaged one."""
    if (path / MANIFEST).exists():
        return True
    return EXPORT_KEY.encode() in (path / CONFIG).read_bytes() if (path / CONFIG).is_file() else (path / ONNX).exists()


def own_files(folder: Path) -> set[str]:
    """The files in a saved folder that Tersa wrote, but for a card or a config that the user has since edited.

    If the manifest is damaged, they are known by their names.
    """
    try:
        fields = _fields(folder)
    except TersaError:
        fields = current_fields({"sha256": [WEIGHTS, ONNX, ONNX_DATA]})
    listed = fields.get("sha256"), fields["files"]
    names = {MANIFEST, *(str(name) for own in listed if isinstance(own, dict | list) for name in own)}
    sums = fields.get("editable")
    unedited = sums if isinstance(sums, dict) else {}
    return {
        entry.name
        for entry in folder.iterdir()
        if entry.name in names
        and not entry.is_dir()
        and (entry.name not in unedited or _sha256(entry.read_bytes()) == unedited[entry.name])
    }


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def manifest_bytes(
    spec: AnySpec,
    target: str,
    precision: Precision,
    batch: int,
    files: Files,
    others: Files | None = None,
    original: Origin | None = None,
) -> bytes:
    """Writes tersa.json. `files` get a checksum that must match, and `others` are only listed."""
    editable = {name: _sha256(content) for name, content in (others or {}).items() if name in EDITABLE}
    first: dict[str, Any] = {"target": target, "precision": precision, "batch": batch, "editable": editable}
    first |= {"original": original.model_dump()} if original else {}
    return _manifest(first, files, others or (), spec.model_dump())


def exported_manifest(manifest: Manifest, compiled: Files, others: Files) -> bytes:
    """The tersa.json of a folder that has only these files."""
    first = manifest.model_dump(include={"target", "precision", "batch", "original", "mixes_batch"})
    editable = {name: _sha256(content) for name, content in others.items()}
    return _manifest(first | {"editable": editable}, compiled, others, manifest.spec.model_dump())


def text_manifest_bytes(files: dict[str, bytes], others: Iterable[str]) -> bytes:
    """A language model describes itself in its config."""
    return _manifest({"task": "text"}, files, others, {})


def _manifest(first: dict[str, Any], files: dict[str, bytes], others: Iterable[str], rest: dict[str, Any]) -> bytes:
    sha256 = {name: _sha256(content) for name, content in files.items()}
    listed = {"sha256": sha256, "files": sorted({*files, *others})}
    return json.dumps({"format_version": FORMAT_VERSION} | first | listed | rest, indent=1).encode()


def holds_text_model(folder: Path) -> bool:
    """Whether a saved folder holds a language model."""
    return _fields(folder).get("task") == "text"


def check_text_folder(folder: Path) -> None:
    """Refuses a language model's folder whose files do not match their checksums."""
    if not isinstance(sums := _fields(folder).get("sha256"), dict) or CONFIG not in sums:
        raise damaged(folder, f"{MANIFEST} lists no {CONFIG}")
    for name, expected in sums.items():
        check_file(folder, Path(name).name, expected)


def check_file(folder: Path, name: str, sha256: str | None) -> None:
    """Refuses a file that does not match its checksum, without holding it in memory."""
    with _existing(folder, name).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise damaged(folder, f"{name} does not match its checksum")


def read_manifest(folder: Path) -> Manifest:
    """Reads and checks the tersa.json of an image model."""
    if (fields := _fields(folder)).get("task") == "text":
        raise TersaError(f"{folder} holds a language model, which reads no images. See `tersa generate`.")
    try:
        own = {name: fields.pop(name) for name in Manifest.model_fields.keys() - {"spec"} if name in fields}
        kind = next((SPECS[key] for key in SPECS if key in fields), Spec)
        return Manifest(**own, spec=kind.model_validate(fields))
    except ValidationError as error:
        raise damaged(folder, f"{MANIFEST}, {first_problem(error)}") from error


def _fields(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise TersaError(f"{folder} is not a folder. Pass one that `tersa speedup` or `tersa train` saved.")
    if (folder / ONNX).is_file() and not (folder / MANIFEST).exists():
        raise TersaError(f"{damaged(folder, f'{MANIFEST} is missing')} If {ONNX} is your own model, pass that file.")
    path = _existing(folder, MANIFEST)
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise damaged(folder, f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES:,} bytes")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not valid JSON ({first_line(error)})") from error
    if not isinstance(fields, dict):
        raise damaged(folder, f"{MANIFEST} has no object at its top level")
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TersaError(
            f"{folder} has format version {version}, newer than this Tersa's {FORMAT_VERSION}. Upgrade Tersa."
        )
    return current_fields(fields)


def read_file(folder: Path, manifest: Manifest, name: str) -> bytes:
    """Reads one of the folder's files, and checks it against its checksum."""
    if name == WEIGHTS and name not in manifest.sha256:
        raise TersaError(f"{folder} is only for serving, and has no PyTorch weights. Pass the folder that it is from.")
    content = _existing(folder, name).read_bytes()
    if _sha256(content) != manifest.sha256.get(name):
        raise damaged(folder, f"{name} does not match its checksum")
    return content


def damaged(folder: Path, how: str) -> TersaError:
    """Makes the error for a folder that cannot be read."""
    return TersaError(f"{folder} is damaged: {how}. Copy the whole folder again, or make it again.")


def _existing(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise damaged(folder, f"{name} is missing")
    return folder / name

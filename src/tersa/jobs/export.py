"""`tersa.export`: a saved folder, cut down to what a server needs."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tersa.deploy.atomic import check_not_input, locked, write_folder
from tersa.deploy.folder import CARD, MANIFEST, exported_manifest, read_manifest
from tersa.deploy.opening import read_compiled, target_of
from tersa.deploy.requirements import REQUIREMENTS, serving_requirements
from tersa.errors import TersaError
from tersa.graph.files import INPUT
from tersa.models.any_spec import exports, signature_of
from tersa.options import public_name
from tersa.report.serving import serving_card


def export(folder: str | os.PathLike[str], output: str | os.PathLike[str], *, force: bool = False) -> dict[str, Any]:
    """Writes the model's files, its tersa.json, a requirements.txt and a card. It returns each one's size in bytes.

    `Predictor`, `predict` and `load` open the result. With `force`, it replaces Tersa's files in an existing `output`.
    """
    folder, output = Path(folder), Path(output)
    manifest = read_manifest(folder)
    if not exports(manifest.spec):
        raise TersaError(f"{folder} holds a model that runs only in PyTorch, so it has no lighter form to serve.")
    check_not_input(output, [folder])
    target, signature = target_of(folder, manifest), signature_of(manifest.spec)
    recipe = target.recipe(".", manifest.spec.cascade, signature.input if signature else INPUT)
    card = serving_card(manifest.original.name if manifest.original else public_name(folder), _verdict(folder), recipe)
    texts = {CARD: card.encode(errors="replace"), REQUIREMENTS: serving_requirements(target).encode()}
    compiled = read_compiled(folder, manifest)
    files = compiled | texts | {MANIFEST: exported_manifest(manifest, compiled, texts)}
    with locked(output):
        write_folder(output, files, force)
    return {"files": {name: len(content) for name, content in files.items()}}


def _verdict(folder: Path) -> str:
    """A folder works without its report."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads((folder / "report.json").read_bytes())["verdict"])
    return ""

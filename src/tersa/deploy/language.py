"""A language model's folder: the files of `save_pretrained`, and our manifest."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersa.adapt.language import fetch_pretrained, fetch_tokenizer, has_tokenizer
from tersa.deploy.atomic import write_folder
from tersa.deploy.folder import MANIFEST, check_text_folder, text_manifest_bytes


@dataclass(frozen=True)
class SavedText:
    model: Any
    tokenizer: Any
    texts: dict[str, str]  # by file name

    def write(self, folder: Path, force: bool = False) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            self.model.save_pretrained(scratch)
            self.tokenizer.save_pretrained(scratch)
            files = {path.name: path.read_bytes() for path in sorted(Path(scratch).iterdir()) if path.is_file()}
        # Users edit these two, as the library's docs tell them to.
        fixed = {name: content for name, content in files.items() if not name.endswith("_config.json")}
        files[MANIFEST] = text_manifest_bytes(fixed, [*files, *self.texts])
        write_folder(folder, files | {name: text.encode(errors="replace") for name, text in self.texts.items()}, force)


def load_transformers(folder: Path) -> Any:
    """Opens a folder from `train` or from `save_pretrained`. The model's `.tokenizer` is the folder's, or None."""
    if (folder / MANIFEST).exists():
        check_text_folder(folder)
    model = fetch_pretrained(str(folder))
    model.tokenizer = fetch_tokenizer(str(folder)) if has_tokenizer(str(folder)) else None
    return model

"""The packages that serving a saved folder needs, beside Tersa's own code."""

import importlib.metadata
import re

from tersa.targets.base import Target

REQUIREMENTS = "requirements.txt"
SERVING = "filelock", "numpy", "onnxruntime", "pillow", "psutil", "pydantic", "rich", "tifffile", "typer"


def serving_requirements(target: Target) -> str:
    """Each has the versions that Tersa itself allows."""
    stated = (line.partition(";")[0].strip() for line in importlib.metadata.requires("tersa") or ())
    lines = {line for line in stated if re.split(r"[^\w-]", line)[0] in (*SERVING, *target.packages)}
    return "".join(f"{line}\n" for line in sorted(lines))

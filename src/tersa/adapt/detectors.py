"""Other libraries' detectors, which Tersa refuses before it loads or runs them."""

from collections.abc import Iterable, Mapping

from tersa.errors import TersaError

DETECTION = "torchvision.models.detection"
ULTRALYTICS_TASKS = "detect", "segment", "pose", "obb"  # its segmenters give a mask for each box


def refuse_detector(
    name: str, outputs: Iterable[str] = (), classes: Iterable[object] = (), metadata: Mapping[str, str] | None = None
) -> None:
    """Refuses a detector, known by the names of its outputs or Python classes, or by its ONNX file's metadata."""
    if (
        any("box" in output.lower() or "detections" in output.lower() for output in outputs)
        or any(str(kind).endswith("ObjectDetection") or str(kind).startswith(DETECTION) for kind in classes)
        or (metadata and metadata.get("author") == "Ultralytics" and metadata.get("task") in ULTRALYTICS_TASKS)
    ):
        raise TersaError(
            f"{name} is a detector. `speedup` has no budget for boxes, so it takes no detectors, and the other "
            "commands take only those that `tersa train` made."
        )

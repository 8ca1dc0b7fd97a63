"""For old and small runtimes: opset 17, static int8 and no control flow. A draft is a file of its own."""

import json
from typing import TYPE_CHECKING

import numpy as np

from tersa.deploy.folder import INPUT, ONNX, Files, Precision, onnx_files, onnx_model
from tersa.deploy.session import Runtime, Session
from tersa.deploy.targets.base import Target
from tersa.errors import TersaError

if TYPE_CHECKING:
    from tersa.deploy.computation import Computation

DRAFT_ONNX, DRAFT_THRESHOLD = "draft.onnx", "draft.json"


class Portable(Target):
    name, runtime, branches = "portable", "ONNX Runtime", False
    files = *Target.files, DRAFT_ONNX, DRAFT_THRESHOLD

    def needs(self, cascade: bool) -> tuple[str, ...]:
        return (ONNX, DRAFT_ONNX, DRAFT_THRESHOLD) if cascade else (ONNX,)

    def build(self, computation: "Computation", precision: Precision) -> Files:
        files = onnx_files(computation.plain())
        if computation.cascade:
            [draft] = computation.gates
            if len(own := onnx_files(computation.plain_gate(draft))) > 1:
                raise TersaError("A portable draft must be under 2 GB. Add --no-draft.")
            threshold = {"threshold": float(np.float32(draft.threshold))}
            files |= {DRAFT_ONNX: own[ONNX], DRAFT_THRESHOLD: json.dumps(threshold).encode()}
        return files

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        model = Session(onnx_model(files), threads, workers=workers)
        if not cascade:
            return model
        threshold = json.loads(files[DRAFT_THRESHOLD])["threshold"]
        return DraftFirst(Session(files[DRAFT_ONNX], threads, workers=workers), threshold, model)

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        model, draft, threshold = (repr(f"{folder}/{name}") for name in (ONNX, DRAFT_ONNX, DRAFT_THRESHOLD))
        if not cascade:
            return f"""import cv2

model = cv2.dnn.readNetFromONNX({model})
model.setInput(pixels)
outputs = model.forward()"""
        return f"""import json
import cv2

draft, model = cv2.dnn.readNetFromONNX({draft}), cv2.dnn.readNetFromONNX({model})
threshold = json.load(open({threshold}))["threshold"]
draft.setInput(pixels)
outputs, doubt = draft.forward(["logits", "doubt"])
if not doubt.item() <= threshold:
    model.setInput(pixels)
    outputs = model.forward()"""


class DraftFirst(Runtime):
    fixed_batch = 1

    def __init__(self, draft: Session, threshold: float, fallback: Session) -> None:
        self.draft, self.threshold, self.fallback, self.name = draft, threshold, fallback, fallback.name

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        logits, uncertainty = self.draft.outputs(pixels)
        sure = uncertainty <= self.threshold
        return [logits if sure.item() else self.fallback(pixels), sure]

"""For old and small runtimes: opset 17, static int8 and no control flow. A draft is a file of its own."""

import json
from typing import TYPE_CHECKING

import numpy as np

from tersa.errors import TersaError
from tersa.graph.files import INPUT, ONNX, Files, onnx_files, onnx_model
from tersa.graph.session import Session
from tersa.models.runtime import Runtime
from tersa.targets.onnxruntime import OnnxRuntime

if TYPE_CHECKING:
    from tersa.targets.design import Design

DRAFT_ONNX, DRAFT_THRESHOLD = "draft.onnx", "draft.json"


class Portable(OnnxRuntime):
    name, branches, static_int8 = "portable", False, True
    files = *OnnxRuntime.files, DRAFT_ONNX, DRAFT_THRESHOLD

    def needs(self, cascade: bool) -> tuple[str, ...]:
        return (ONNX, DRAFT_ONNX, DRAFT_THRESHOLD) if cascade else (ONNX,)

    def build(self, design: "Design") -> Files:
        from tersa.targets.routing import draft_graph_with_doubt, last_stage_graph, plain_file

        files = onnx_files(plain_file(last_stage_graph(design), design))
        if design.cascade:
            if len(own := onnx_files(plain_file(draft_graph_with_doubt(design), design))) > 1:
                raise TersaError("A portable draft must be under 2 GB. Add --no-draft.")
            threshold = {"threshold": float(np.float32(design.most_doubt(0)))}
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

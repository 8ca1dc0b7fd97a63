"""NVIDIA GPUs: float16, in ONNX Runtime's CUDA provider."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from tersa.errors import TersaError
from tersa.graph.files import INPUT, ONNX, ONNX_DATA, Files, onnx_files, onnx_model
from tersa.graph.session import Session
from tersa.models.runtime import Runtime
from tersa.models.spec import Run
from tersa.targets.base import MODEL_LEVERS
from tersa.targets.onnxruntime import IMPORT_ONNX_RUNTIME, OnnxRuntime

if TYPE_CHECKING:
    from tersa.adapt.source import Original
    from tersa.targets.design import Design

PROVIDER = "CUDAExecutionProvider"
# TF32 would round the float32 model, which must reproduce the original.
SETTINGS = {"use_tf32": 0}
# Each has a kernel in the CUDA provider. Any other would run on the CPU, between two copies.
OPERATORS = frozenset(
    """Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv Cos
    CumSum Div Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool Greater
    GreaterOrEqual HardSigmoid HardSwish Identity LayerNormalization Less LessOrEqual Log LogSoftmax MatMul Max MaxPool
    Min Mul Neg Not Or Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize
    Round ScatterElements ScatterND Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile TopK
    Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


class Cuda(OnnxRuntime):
    name, made_for, cascades, takes_traced = "cuda", "cuda", False, False
    rounding = "float16"
    levers = "tersa.levers.float16:Float16", *MODEL_LEVERS

    def baseline(self, original: "Original") -> Run:
        import torch

        from tersa.adapt.running import CompiledOriginal

        if self.device == "cpu":
            return super().baseline(original)
        return CompiledOriginal(original, torch.device(self.device))

    def prepare(self, device: str | None) -> str:
        if PROVIDER not in onnxruntime.get_available_providers():
            raise TersaError(
                "The target cuda needs ONNX Runtime's build for GPUs, in place of the usual one. Run: pip install "
                "'tersa[cuda]' && pip install --force-reinstall --no-deps onnxruntime-gpu"
            )
        self.device = device if device and device != "cpu" else "cuda"
        return super().prepare(device)

    def build(self, design: "Design") -> Files:
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        from tersa.graph.nodes import WIDE
        from tersa.targets.routing import last_stage_graph, plain_file

        graph = last_stage_graph(design)
        if ONNX_DATA in (files := onnx_files(plain_file(graph, design))):
            raise TersaError("The target cuda takes models of up to 2 GB in float32. Choose another target.")
        model = onnx.load_from_string(files[ONNX])
        if unlisted := sorted({node.op_type for node in model.graph.node} - OPERATORS):
            raise TersaError(
                f"This model needs {unlisted[0]}, which the target cuda lacks. Try another --reducer or --draft."
            )
        if design.precision == "fp32":
            return files
        # A reducer's costs and ranks, and the places of merged tokens, need float32's range.
        wide = [node.name for node in graph if WIDE in node.meta or node.op_type in ("Round", "Cast")]
        model = convert_float_to_float16(model, keep_io_types=True, node_block_list=wide)
        return {ONNX: _sorted(model)}

    def open(self, files: Files, threads: int | None, cascade: bool = False, workers: int = 1) -> Runtime:
        """A saved folder opens on the CPU, slowly."""
        if self.device == "cpu":
            return Session(onnx_model(files), threads, workers=workers)
        number = int(self.device.partition(":")[2] or 0)
        return DeviceSession(onnx_model(files), threads, (PROVIDER, SETTINGS | {"device_id": number}), "cuda", number)

    def recipe(self, folder: str, cascade: bool, input_name: str = INPUT) -> str:
        return f"""{IMPORT_ONNX_RUNTIME}
providers = [("{PROVIDER}", {SETTINGS})]
session = onnxruntime.InferenceSession({f"{folder}/{ONNX}"!r}, providers=providers)
outputs = session.run(None, {{{input_name!r}: pixels}})[0]"""


class DeviceSession(Session):
    """It is timed with its input and its outputs on the device."""

    def __init__(self, model: bytes, threads: int | None, provider: tuple[str, Any], kind: str, number: int) -> None:
        super().__init__(model, threads, provider=provider)
        self.place = kind, number

    def with_input(self, pixels: np.ndarray) -> Callable[[], object]:
        def run() -> list[onnxruntime.OrtValue]:
            for binding in bindings:
                self._session.run_with_iobinding(binding)
                binding.synchronize_outputs()
            return [binding.get_outputs()[0] for binding in bindings]

        inputs = [onnxruntime.OrtValue.ortvalue_from_numpy(x, *self.place) for x in self._calls(pixels)]
        bindings = [self._session.io_binding() for _ in inputs]
        for binding, value in zip(bindings, inputs, strict=True):
            binding.bind_ortvalue_input(self._input, value)
            for output in self._session.get_outputs():
                binding.bind_output(output.name, *self.place)
        return run

    def _calls(self, pixels: np.ndarray) -> list[np.ndarray]:
        return [one[None] for one in pixels] if self.fixed_batch else [pixels]


def _sorted(model: Any) -> bytes:
    """The converter puts its casts last, and ONNX wants each value before its use."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel.graph_topological_sort(model.graph)
    return model.SerializeToString()

"""NVIDIA GPUs: float16, with only operators that both TensorRT and ONNX Runtime's CUDA provider have."""

from typing import TYPE_CHECKING, Any

import onnxruntime

from tersa.deploy.folder import ONNX, ONNX_DATA, Files, Precision, onnx_files, onnx_model
from tersa.deploy.session import Runtime, Session
from tersa.deploy.targets.base import IMPORT_ONNX_RUNTIME, Target
from tersa.errors import TersaError

if TYPE_CHECKING:
    from tersa.deploy.computation import Computation

PROVIDER = "CUDAExecutionProvider"
# Each is in onnx-tensorrt's docs/operators.md for TensorRT 9.2, and has a kernel in the CUDA provider.
OPERATORS = frozenset(
    """Abs Add And ArgMax ArgMin BatchNormalization Cast Clip Concat Constant ConstantOfShape Cos CumSum Div Equal Erf
    Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual Identity LayerNormalization Less
    LessOrEqual Log MatMul Max Min Mul Neg Not Or Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin
    ReduceSum Relu Reshape Round ScatterElements ScatterND Shape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh
    Tile TopK Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


class Cuda(Target):
    name, runtime, low_precision = "cuda", "ONNX Runtime", "fp16"

    def prepare(self, device: str) -> str:
        if PROVIDER not in onnxruntime.get_available_providers():
            raise TersaError(
                "The target cuda needs ONNX Runtime's build for GPUs, in place of the usual one. Run: pip install "
                "'tersa[cuda]' && pip install --force-reinstall --no-deps onnxruntime-gpu"
            )
        self.device = "cuda" if device == "cpu" else device
        return self.device

    def build(self, computation: "Computation", precision: Precision) -> Files:
        import onnx
        from onnxruntime.transformers.float16 import convert_float_to_float16

        from tersa.deploy.graph import INLINED

        if ONNX_DATA in (files := onnx_files(computation.plain())):
            raise TersaError("The target cuda takes models of up to 2 GB in float32. Use --device cuda alone.")
        model = onnx.load_from_string(files[ONNX])
        if unlisted := sorted({node.op_type for node in model.graph.node} - OPERATORS):
            raise TersaError(f"This model needs {unlisted[0]}, which the target cuda lacks. Try another --reducer.")
        if precision == "fp32":
            return files
        # A reducer's costs and ranks, and the places of merged tokens, need float32's range.
        wide = [node.name for node in model.graph.node if node.name.startswith((INLINED, "Round", "Cast"))]
        model = convert_float_to_float16(model, keep_io_types=True, node_block_list=wide)
        return {ONNX: _sorted(model)}

    def open(self, files: Files, threads: int | None, cascade: bool = False, lanes: int = 1) -> Runtime:
        """A saved folder opens on the CPU, slowly."""
        kind, _, number = self.device.partition(":")
        # TF32 would round the float32 model, which must reproduce the original.
        provider = (PROVIDER, {"device_id": int(number or 0), "use_tf32": 0}) if kind == "cuda" else None
        return Session(onnx_model(files), threads, lanes=lanes, provider=provider)

    def recipe(self, folder: str, cascade: bool) -> str:
        return f"""{IMPORT_ONNX_RUNTIME}
providers = ["TensorrtExecutionProvider", "{PROVIDER}", "CPUExecutionProvider"]
session = onnxruntime.InferenceSession({f"{folder}/{ONNX}"!r}, providers=providers)
outputs = session.run(None, {{"pixel_values": pixels}})[0]"""


def _sorted(model: Any) -> bytes:
    """The converter puts its casts last, and ONNX wants each value before its use."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel.graph_topological_sort(model.graph)
    return model.SerializeToString()

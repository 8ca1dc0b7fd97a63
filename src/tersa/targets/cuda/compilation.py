"""Compiles a stage on the machine that serves it. PyTorch keeps the code in its cache, for the next start."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn

from tersa.errors import TersaError, first_line
from tersa.models.cascade import Stage
from tersa.models.vit import ViT
from tersa.targets.cuda.graphs import inferring

BACKEND = "inductor"
# Past its usual limit of eight forms of a block, the compiler would leave the others as they are.
SETTINGS = {"recompile_limit": 256, "accumulated_recompile_limit": 1024, "specialize_float": True}

warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # its advice would round the guards


def compiled(stage: nn.Module, example: Tensor) -> Stage:
    """It serves any batch size. It may change the stage, and the work is done on the first call."""
    if isinstance(vit := getattr(stage, "model", None), ViT):
        # A few forms of one block serve every schedule, so the search seldom waits, and a start takes seconds.
        blocks: list[Any] = [torch.compile(block, dynamic=True, backend=BACKEND) for block in vit.blocks]
        vit.blocks = nn.ModuleList(blocks)
        return partial(compiling, stage)
    # A draft's maps are read by hooks, which only an export follows.
    stage.to(memory_format=torch.channels_last)
    with inferring(example):
        program = torch.export.export(stage, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    exported = program.module(check_guards=False)
    exported.graph.eliminate_dead_code()  # the compiler would split the graph at each unused call that gives no tensor
    exported.recompile()
    return partial(_for_any_batch, torch.compile(exported, backend=BACKEND))


def _for_any_batch(stage: Stage, pixels: Tensor) -> tuple[Tensor, ...]:
    torch._dynamo.maybe_mark_dynamic(pixels, 0)
    return compiling(stage, pixels)


def compiling(run: Callable[[Tensor], Any], pixels: Tensor) -> Any:
    """Calls a function that may compile."""
    try:
        with torch._dynamo.config.patch(SETTINGS):
            return run(pixels)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise TersaError(
            f"PyTorch could not compile the model: {first_line(error)[:300].rstrip('.')}. It needs a C compiler, such "
            "as gcc, and Python's headers."
        ) from error

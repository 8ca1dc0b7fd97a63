"""A deployed model as a torch module: pixels in, one float32 tensor out."""

import torch
from torch import Tensor, nn

from tersa.models.any_spec import AnySpec
from tersa.models.runtime import Runtime
from tersa.targets.cuda.runtime import TorchRuntime


class RuntimeModule(nn.Module):
    """For inference only. The output is on the device that the input came from."""

    def __init__(self, spec: AnySpec, session: Runtime) -> None:
        super().__init__()
        self.spec, self.preprocess, self.labels = spec, spec.preprocess, spec.labels
        self.session, self.runtime, self.route = session, session.name, session.route
        self.eval()

    def forward(self, pixel_values: Tensor) -> Tensor:
        self.preprocess.check_batch(pixel_values.shape)
        if isinstance(self.session, TorchRuntime):
            return self.session.answers(pixel_values)[0].to(pixel_values.device)
        pixels = pixel_values.detach().to("cpu", torch.float32).contiguous().numpy()
        return torch.from_numpy(self.session(pixels)).to(pixel_values.device)

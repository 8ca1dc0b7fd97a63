"""A vision transformer: ours, or one that an importer can turn into ours."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tersa.adapt.any_module import OWN_CODE, library_of
from tersa.adapt.importer import checked_preprocessing, describe, import_vit
from tersa.adapt.running import original_run
from tersa.adapt.source import Source, unsupported
from tersa.adapt.transformers_vit import FAMILIES
from tersa.deploy.result import checked_size
from tersa.deploy.runner import Runner
from tersa.graph.from_vit import export
from tersa.kinds.base import Given
from tersa.kinds.traced import BlackBox, TracedKind
from tersa.measure import saliency
from tersa.models.cascade import Cascade
from tersa.models.devices import find_device
from tersa.models.spec import Reduction, Spec
from tersa.models.vit import ViT
from tersa.report.explain import Panel
from tersa.report.pictures import token_groups, token_picture
from tersa.targets.cuda.runtime import TorchRuntime

MOST_TOKEN_PANELS = 3


class ViTKind(TracedKind):
    @classmethod
    def claims(cls, given: Given) -> bool:
        """Other libraries' models come here by default, and those that no importer knows run by their own code."""
        return isinstance(given.spec, Spec)

    def source(self) -> Source:
        """Ours counts as its weights with no reduction, unless they were fitted to it."""
        family = self.given.config.get("model_type")
        if family not in (*FAMILIES, "timm_wrapper", None):  # before a download
            raise unsupported(f"{self.name} is a {family} model, which")
        if self.gives == "boxes":
            raise unsupported("A detector")
        if self.given.output_name or self.given.scores == "probabilities":
            raise unsupported("Another output than a ViT's own")
        model = self.loaded
        if isinstance(model, ViT) and not model.spec.fitted:
            model = model.reduced(Reduction(shortcut=False))
        source = self.given.completed(describe(model, self.given))
        if isinstance(model, ViT) or library_of(model) != OWN_CODE:
            return source
        if activation := self.original().spec.activation:  # a subclass may add anything to the forward pass
            raise unsupported(f"A ViT that ends in a {activation}")
        return replace(source, notes=tuple(dict.fromkeys(source.notes + self.original().notes)))

    def module(self) -> ViT:
        """Ours keeps its reduction, but not its draft."""
        return self.loaded if self._as_saved else self._imported[0]

    def explained(self) -> Any:
        """Another attention shows no map, so only its outputs can be seen."""
        swapped = self.claims(self.given) and self.given.spec.architecture.mixing
        return BlackBox(self.runner(1, "cpu", None)) if swapped else super().explained()

    def own_notes(self) -> tuple[str, ...]:
        return () if self._as_saved else self._imported[1]

    def own_runner(self, batch: int | None, device: str) -> Runner:
        target = find_device(device)
        if isinstance(self.given.model, ViT | Cascade) and self._as_saved:
            runtime = TorchRuntime.of_model(self.given.model, target)
            return Runner(self.given.spec, runtime, "PyTorch fp32", batch or 1, runtime.route)
        source = self.source()
        checked_preprocessing(source)
        spec = source.spec.model_copy(update={"reduction": Reduction(shortcut=False)})
        return Runner(spec, original_run(source, target), "PyTorch fp32", batch or 1, notes=source.notes)

    def export(self) -> bytes:
        return export(self.module())

    def own_saliency(self, module: ViT, picture: np.ndarray, label: int | None) -> tuple[Any, np.ndarray, Any]:
        arch, pixels = module.spec.architecture, module.preprocess.normalize(picture[None])
        groups, panels = token_groups(module, pixels), dict[str, Panel]()
        seen = saliency.of_vit(module, torch.from_numpy(pixels), label, groups)
        picture = picture[: arch.grid[0] * arch.patch_size[0], : arch.grid[1] * arch.patch_size[1]]
        for place in np.linspace(len(groups) - 1, 0, min(len(groups), MOST_TOKEN_PANELS), dtype=int)[::-1]:
            block = list(groups)[place]
            title = f"After block {block}: {module.spec.reduction.schedule[block - 1]} of {arch.patches} tokens"
            panels[title] = token_picture(picture, groups[block][0], arch), None
        return seen, picture, panels

    def student(self) -> ViT:
        return self.module()

    @property
    def _as_saved(self) -> bool:
        """Whether it is ours, and no option changes it."""
        return self.claims(self.given) and all(change is None for change in self.given.changes.values())

    @cached_property
    def to_train(self) -> tuple[ViT, tuple[str, ...]]:
        """Our ViT, and what was assumed. A model too large to save is refused before its weights are copied."""
        source = self.source()
        checked_size(source.spec)
        return import_vit(source), source.notes

    @cached_property
    def _imported(self) -> tuple[ViT, tuple[str, ...]]:
        source = self.source()
        return import_vit(source), source.notes

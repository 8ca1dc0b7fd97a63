"""A candidate as a design for its target, and as a module to save beside the target's files."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from tersa.deploy.folder import MANIFEST, manifest_bytes
from tersa.deploy.modules import RuntimeModule
from tersa.graph.checks import check_draft_export, check_export
from tersa.jobs.speedup.candidates import Candidate
from tersa.jobs.speedup.cascade.stages import observer
from tersa.kinds.footprint import resident_mb
from tersa.models.any_spec import AnySpec, signature_of
from tersa.models.cascade import Cascade
from tersa.models.network_spec import USUAL_SCORE
from tersa.models.outputs import OutputActivation
from tersa.models.spec import Spec
from tersa.models.traced_spec import TracedSpec
from tersa.models.vit import ViT
from tersa.search.builder import Builder, Built
from tersa.targets.design import Design, Variant


def design_of(builder: Builder, candidate: Candidate, activation: OutputActivation | None = None) -> Design:
    """The whole file, with the ends of the user's model."""
    stages, close_call = list[Variant](), None
    for stage, threshold in zip(candidate.stages, (*candidate.thresholds, None), strict=True):
        if isinstance(stage.model, Variant):
            stages.append(stage.model.answering_from(threshold or 0.0))
        else:
            stages.append(builder.variant(stage.model))
            close_call = threshold if threshold is not None else close_call
    design = Design(builder.spec, tuple(stages), close_call, activation)
    spec = _spec(builder, design)
    ends = {"activation": activation or builder.spec.activation, "signature": signature_of(builder.original.spec)}
    spec = spec.model_copy(update=ends) if isinstance(spec, TracedSpec) else spec
    if candidate.fast_decoding:
        spec = spec.model_copy(update={"preprocess": builder.target.decoding().turned_on(spec.preprocess)})
    return replace(design, spec=spec)


def _spec(builder: Builder, design: Design) -> AnySpec:
    whole = builder.spec
    if design.alone:
        [draft] = design.stages
        return TracedSpec(
            traced="draft",
            preprocess=whole.preprocess,
            output_shape=whole.output_shape,
            labels=whole.labels,
            task=whole.task,
            min_score=getattr(whole, "min_score", USUAL_SCORE),
            parameters=sum(weight.numel() for weight in draft.module.parameters()),
            gmacs=draft.gmacs,
            draft_alone=True,
        )
    if isinstance(whole, TracedSpec):
        return whole.model_copy(update={"gmacs": builder.variant(builder.exact).gmacs, "cascade": design.cascade})
    return in_pytorch(design).spec


def in_pytorch(design: Design) -> ViT | Cascade:
    """A design for our ViT, in float32."""
    vit = design.stages[len(design.drafts)].module
    return Cascade([draft.module for draft in design.drafts], vit, design.close_call) if design.cascade else vit


def check_exports(builder: Builder, candidate: Candidate, pixels: np.ndarray) -> None:
    """What Tersa writes by hand must agree with PyTorch, in float32. A trace was checked when it was made."""
    for stage in candidate.stages:
        if isinstance(stage.model, Variant):
            check_draft_export(stage.model.module, observer(builder, stage.model.root).runtime, pixels)
    if builder.vit and candidate.plan is not None:
        in_float32 = builder.built(tuple(lever for lever in candidate.plan if not lever.precision))
        check_export(in_float32.design.stages[0].module, in_float32.runtime, pixels)
    builder.free_memory()


def to_save(built: Built) -> nn.Module:
    """The module whose spec and weights go beside the files. A traced model has no weights but those in them."""
    if not isinstance(spec := built.design.spec, Spec):
        return RuntimeModule(spec, built.runtime)
    model = in_pytorch(built.design)
    model = model if isinstance(model, Cascade) else ViT.from_weights(spec, model.state_dict())
    model.spec = spec
    return model


def memory_mb(built: Built, batch: int) -> float | None:
    """What a process that serves the model holds, where that can be measured."""
    if built.target.made_for != "cpu":
        return None
    with tempfile.TemporaryDirectory() as folder:
        manifest = manifest_bytes(built.design.spec, built.target.name, built.design.precision, batch, built.files)
        for name, content in (built.files | {MANIFEST: manifest}).items():
            Path(folder, name).write_bytes(content)
        return resident_mb(folder, batch, "cpu", built.threads)

"""Turns drafts into stages: each in float32 or rounded, with its guards, and timed."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from tersa.certify.images import ImageSet
from tersa.graph.from_draft import draft_graph, trace_trunk
from tersa.jobs.speedup.candidates import Stage, stage_times
from tersa.jobs.speedup.cascade.guards import GUARD_IMAGES, LIMIT_IMAGES, fit_guards, guard_limits, guarded_margins
from tersa.models.draft import UNCERTAINTIES, Draft, Observed, Observer
from tersa.models.traced_spec import TracedSpec
from tersa.progress import showing_progress
from tersa.search.builder import Builder, Built
from tersa.search.plan import Plan
from tersa.search.scorer import Scorer
from tersa.search.work import as_arrays, as_tensors
from tersa.targets.design import Design, Variant

TIMED_ROUNDS = 24  # a draft's rounds are so short that one busy second would spoil the usual dozen
ROUNDING_PAYS = 0.9  # of float32's time
HARMLESS = 1.1  # times its distortion in float32, with which a rounded draft takes that one's place


@dataclass(frozen=True, eq=False)
class Trained:
    """A draft whose guards are yet to be fitted."""

    model: Draft
    name: str
    facts: dict[str, Any] = field(default_factory=lambda: {"views": 0, "minutes": 0.0})  # for the report


@dataclass(frozen=True, eq=False)
class _Form:
    """A draft in one precision."""

    trained: Trained
    plan: Plan
    builder: Builder

    def variant(self, draft: Draft) -> Variant:
        """With any guards. Its trunk is traced only once."""
        trunk = partial(self.builder.remembered, self.trained, partial(trace_trunk, self.trained.model))
        return self.builder.variant(self.plan, Variant(draft, lambda: draft_graph(draft, trunk())))

    @cached_property
    def unguarded(self) -> Built:
        return observer(self.builder, self.variant(self.trained.model))

    def observe(self, images: ImageSet) -> Observed:
        return observed(self.unguarded, images, self.trained.model)


def observer(builder: Builder, variant: Variant) -> Built:
    """A model whose rows hold the fields of `Observed`."""
    draft = variant.module
    spec = TracedSpec(traced="draft", preprocess=draft.preprocess, output_shape=(draft.observed_width,))
    observed = Variant(Observer(draft), lambda: variant.graph, variant.precision)
    return builder.build(Design(spec, (observed,)))


def observed(built: Built, images: ImageSet, draft: Draft) -> Observed:
    """Runs an `observer`, for all but its raw output, which may be a large map."""
    unscored = replace(images, scored=lambda _, rows: rows[:, draft.raw_width :])
    return Observed.of(unscored.outputs(built.runtime, 8, "Running a draft"), 0)


def _answers(scorer: Scorer, built: Built, draft: Draft, images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    """Runs an `observer`, for its outputs as the budget sees them, and its uncertainties."""

    def scored(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        seen = Observed.of(rows, draft.raw_width)
        outputs = scorer.builder.task.scored(pixels, draft.finished(torch.from_numpy(seen.raw)).numpy())
        return np.concatenate([outputs.reshape(len(rows), -1), seen.uncertainties], 1)

    key = f"{built.digest}{draft.spec.scale or draft.spec.score_power or ''}"
    rows = scorer.local.outputs(key, replace(images, scored=scored), lambda: built.runtime, 8, "Running a draft")
    like = scorer.images.original
    return rows[:, :-UNCERTAINTIES].reshape(-1, *like.shape[1:]).astype(like.dtype), rows[:, -UNCERTAINTIES:]


def draft_stages(scorer: Scorer, drafts: list[Trained], known: ImageSet, unseen: ImageSet) -> list[Stage]:
    """Their guards are fitted to some `known` images, and get their limits on the others and the `unseen` ones."""
    roundings = [(lever(),) for lever in scorer.builder.obstacles if lever.precision][:1]
    by_draft = [[_Form(draft, plan, scorer.builder) for plan in [(), *roundings]] for draft in drafts]
    times = _times(scorer, [form for forms in by_draft for form in forms]) if drafts else {}
    kept = [form for forms in by_draft for form in _worth_trying(scorer, forms, times)]
    return [_stage(scorer, form, times[form], known, unseen) for form in kept]


def _times(scorer: Scorer, forms: list[_Form]) -> dict[_Form, dict[str, Any]]:
    """They are timed together, as the choice between them turns on a tenth of a millisecond."""
    files = [form.unguarded for form in forms]
    runs = {f"{number} {one.digest}": partial(getattr, one, "runtime") for number, one in enumerate(files)}
    times_at = partial(scorer.times, runs, scorer.rounded or scorer.exact, TIMED_ROUNDS)
    return dict(zip(forms, stage_times(scorer, times_at), strict=True))


def _worth_trying(scorer: Scorer, forms: list[_Form], times: dict[_Form, dict[str, Any]]) -> list[_Form]:
    """Of one draft's forms, of which the first is in float32."""

    def distortion(form: _Form) -> float:
        with showing_progress(False):
            return scorer.distortion(_answers(scorer, form.unguarded, form.trained.model, scorer.images)[0])

    plain, *others = forms
    faster = [form for form in others if times[form]["time"] <= ROUNDING_PAYS * times[plain]["time"]]
    return faster if any(distortion(form) <= HARMLESS * distortion(plain) for form in faster) else [plain, *faster]


def _stage(scorer: Scorer, form: _Form, timing: dict[str, Any], known: ImageSet, unseen: ImageSet) -> Stage:
    key = f"guards of {form.unguarded.digest} on {known[:GUARD_IMAGES].key}"
    fitted = scorer.guiding.once(key, lambda: as_arrays(fit_guards(form.observe, known)))
    variant = form.variant(draft := form.trained.model.with_guards(as_tensors(fitted)))
    built = observer(scorer.builder, variant)
    rows = partial(_answers, scorer, built, draft)
    unfitted = unseen, known[GUARD_IMAGES:][:LIMIT_IMAGES]
    limits = guard_limits(np.concatenate([rows(images)[1] for images in unfitted if images]))
    draft.spec = draft.spec.model_copy(update={"limits": limits})

    words = [lever.words(scorer.builder) for lever in form.plan]
    description = " ".join([form.trained.name, "at", "×".join(map(str, draft.spec.size)), *words])
    scorer.announce(f"a draft, {description}", timing["time"])
    facts = form.trained.facts | {"gmacs": variant.gmacs, "precision": variant.precision}
    stage = Stage(variant, description, 0, lambda x: rows(x)[0], lambda x: guarded_margins(rows(x)[1], limits), facts)
    return replace(stage, **timing)

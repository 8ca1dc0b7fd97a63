"""Builds the very file that ships, certifies it once more, and times it against the original."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tersa.certify.evidence import Evidence
from tersa.certify.images import ImageSet
from tersa.certify.sequence import Outcome, Tested, judged, run_test
from tersa.deploy.checked_export import CHECKED_BATCH, check_draft_export
from tersa.deploy.folder import Files
from tersa.deploy.modules import RuntimeModule
from tersa.errors import TersaError
from tersa.jobs.speedup.backends.base import Design, Plan
from tersa.jobs.speedup.candidates import Candidate
from tersa.jobs.speedup.search.scorer import FASTER, Scorer
from tersa.measure.intervals import Estimate
from tersa.measure.timer import Timings, on_input, time_interleaved
from tersa.models.outputs import OutputActivation, as_logits, is_finite
from tersa.models.spec import Run
from tersa.models.traced_spec import Signature
from tersa.progress import notice
from tersa.resources import trim_heap

ORIGINAL, SHIPPED = "Original", "Shipped"
NOISE = 0.85  # an estimated speed and a measured one differ by about this factor


def mean_time(tested: Tested[Candidate]) -> float:
    """A candidate's time on the calibration set, as a multiple of the baseline's."""
    return tested.candidate.mean_time(tested.route)


def _preference(tested: Tested[Candidate]) -> tuple[bool, float]:
    """The best comes last. Reduced decoding counts first, as no model's time shows what it saves."""
    return tested.candidate.reduced_decoding, -mean_time(tested)


@dataclass(frozen=True)
class Finished:
    tested: Tested[Candidate]  # by the outputs of these very files
    design: Design
    model: RuntimeModule
    files: Files
    outputs: np.ndarray  # on the calibration set
    levers: dict[str, Plan]  # each adds to the one before, up to the design's plan
    timings: Timings  # of the original, each lever, the shipped model and, in a cascade, each stage by its number

    @property
    def speedup(self) -> Estimate:
        return self.timings.speedup(SHIPPED, over=ORIGINAL)


@dataclass(frozen=True)
class Finisher:
    scorer: Scorer
    evidence: Evidence
    original: Run
    original_time: float  # as a multiple of the baseline's
    activation: OutputActivation | None
    signature: Signature | None

    @property
    def images(self) -> ImageSet:
        return self.evidence.images

    def fastest(self, outcome: Outcome[Candidate]) -> Finished:
        """Finishes the fastest certified candidate, or else the mildest. Fewer stages may beat their estimate."""
        remaining = sorted(outcome.passed, key=_preference) or outcome.beyond[:1]
        best: Finished | None = None
        stages = 0
        while remaining:
            tested = remaining.pop()
            candidate, expected = tested.candidate, NOISE * self.original_time / mean_time(tested)
            if best and (len(candidate.stages) >= stages or expected <= best.speedup.value):
                continue
            if best and best.design.reduced_decoding and not candidate.reduced_decoding:
                continue
            finished = self.finish(tested)
            if remaining and not finished.tested.holds:  # rounding in the whole file has tipped an answer
                continue
            stages = len(candidate.stages)
            best = max(filter(None, [best, finished]), key=lambda one: one.speedup.value)
        assert best is not None
        return best

    def fast_enough(self, candidates: Sequence[Candidate], min_speedup: float) -> Finished:
        """The mildest that is so fast. No loss on the calibration set sways the choice, so its bound holds."""
        most, fastest = self.original_time / min_speedup, self.original_time / candidates[-1].time
        for candidate in candidates:
            if candidate.time <= most or (candidate is candidates[-1] and fastest >= NOISE * min_speedup):
                finished = self.finish(run_test(candidate, self.evidence))
                fastest = finished.speedup.value
                if fastest >= min_speedup and is_finite(finished.outputs):
                    return finished
                most = candidate.time * min(fastest / min_speedup, FASTER)
        raise TersaError(
            f"No model was {min_speedup:g} times as fast as the original on this machine, so none was made. The "
            f"fastest reached about {fastest:.1f}. Try a lower --min-speedup, with --resume to reuse this run's work."
        )

    def finish(self, tested: Tested[Candidate]) -> Finished:
        notice("Building the file, and testing and timing it as it will be served")
        scorer, backend = self.scorer, self.scorer.backend
        design = replace(tested.candidate.design(backend.exact), activation=self.activation, signature=self.signature)
        scorer.free_memory()
        pixels = self.images.batch(CHECKED_BATCH)
        backend.check(design.plan, pixels)
        for draft in design.drafts:
            check_draft_export(draft, pixels, backend.run)
        model, files = backend.ship(design)
        served = self.images.decoded(design.reduced_decoding).outputs(model.session, scorer.batch, "Testing the file")
        outputs, levers = as_logits(served, design.activation), backend.levers(design.plan)
        tested = judged(tested.candidate, outputs, tested.route, self.evidence)
        return Finished(tested, design, model, files, outputs, levers, self.time(tested, levers, model))

    def time(self, tested: Tested[Candidate], levers: dict[str, Plan], model: RuntimeModule) -> Timings:
        """A cascade's mean weighs each stage's time by the share of the images that it answers."""
        trim_heap()
        stages, pixels = len(tested.candidate.stages), self.images.batch(self.scorer.batch)
        *earlier, last = levers
        is_plan, build = stages == 1 and tested.candidate.has_fallback, self.scorer.backend.build
        runs = {ORIGINAL: self.original} | {name: build(levers[name]) for name in (earlier if is_plan else levers)}
        if is_plan:
            seconds = time_interleaved(on_input(runs | {last: model.session}, pixels), time_limit=25).seconds
            return Timings(seconds | {SHIPPED: seconds[last]})
        calls, images = on_input(runs, pixels), self.images.decoded(tested.candidate.reduced_decoding)
        for stage in range(stages):
            calls |= on_input({str(stage): model.session}, self.one_batch(images[tested.route == stage]))
        seconds = time_interleaved(calls, time_limit=25).seconds
        mean = sum((tested.route == stage).mean() * seconds[str(stage)] for stage in range(stages))
        return Timings(seconds | {SHIPPED: np.asarray(mean)})

    def one_batch(self, images: ImageSet) -> np.ndarray:
        """Of a stage's images. If none reached it, noise stands in, which no draft is sure of."""
        batch = self.scorer.batch
        if images:
            return images.batch(batch)
        return np.random.default_rng(0).normal(0, 9, (batch, *images.preprocess.shape)).astype(np.float32)

"""Certifies the candidates, builds the very file that ships, certifies that once more, and times it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tersa.certify.evidence import Evidence
from tersa.certify.images import ImageSet
from tersa.certify.sequence import Outcome, Tested, certify, judged, run_test
from tersa.errors import TersaError
from tersa.graph.checks import CHECKED_BATCH
from tersa.jobs.speedup.candidates import Candidate
from tersa.jobs.speedup.drafting import class_notes
from tersa.jobs.speedup.preparation import Job
from tersa.jobs.speedup.searching import NOISE
from tersa.jobs.speedup.shipping import check_exports, design_of
from tersa.measure.intervals import Estimate
from tersa.measure.timer import Sweep, Timings, on_input, time_interleaved
from tersa.models.outputs import OutputActivation, as_logits, is_finite
from tersa.models.spec import Run
from tersa.progress import notice
from tersa.resources import trim_heap
from tersa.search.builder import Built
from tersa.search.plan import Plan, lever_in, with_lever
from tersa.search.scorer import FASTER, Scorer

ORIGINAL, SHIPPED = "Original", "Shipped"
TIMED_SECONDS, TIMED_IMAGES = 15, 1024


def mean_time(tested: Tested[Candidate]) -> float:
    """A candidate's time on the calibration set, as a multiple of the exact plan's."""
    return tested.candidate.mean_time(tested.route)


def _preference(tested: Tested[Candidate]) -> tuple[bool, float]:
    """The best comes last. Fast decoding counts first, as no model's time shows what it saves."""
    return tested.candidate.fast_decoding, -mean_time(tested) * tested.candidate.size_penalty


def best_of(passed: Sequence[Tested[Candidate]]) -> Tested[Candidate]:
    """The one to ship, by the estimated times."""
    return max(passed, key=_preference)


@dataclass(frozen=True)
class Finished:
    tested: Tested[Candidate]  # by the outputs of these very files
    built: Built
    outputs: np.ndarray  # on the calibration set
    levers: dict[str, Plan]  # each adds to the one before, up to the candidate's plan
    timings: Timings  # of the original, each lever, the shipped model and, in a cascade, each stage by its number

    @property
    def speedup(self) -> Estimate:
        return self.timings.speedup(SHIPPED, over=ORIGINAL)

    @property
    def leading(self) -> int:
        """The place, in any certificate, of the budget's own condition that this one meets most narrowly."""
        own = [one for one in self.tested.certificate.conditions if not one.secondary]
        return int(np.argmax([one.excess for one in own]))

    def estimated(self, time: float) -> float:
        """A speed-up over the original, carried over from a time against this model's."""
        return self.speedup.value * mean_time(self.tested) / time


@dataclass(frozen=True)
class Finisher:
    scorer: Scorer
    evidence: Evidence
    original: Run
    activation: OutputActivation | None

    @cached_property
    def original_time(self) -> float:
        return self.scorer.original_time(self.original)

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
            if best and best.tested.candidate.fast_decoding and not candidate.fast_decoding:
                continue
            finished = self.finish(tested)
            if remaining and not finished.tested.holds:  # rounding in the whole file has tipped an answer
                continue
            stages = len(candidate.stages)
            best = max(filter(None, [best, finished]), key=lambda one: one.speedup.value)
        assert best is not None
        return best if best.speedup.value > 1 else self.as_the_baseline(outcome, best)

    def as_the_baseline(self, outcome: Outcome[Candidate], slower: Finished) -> Finished:
        """Where nothing beats a rounded original, it is not worth any further loss."""
        rounded = self.scorer.builder.target.rounds_the_baseline and self.scorer.rounded
        plain = [tested for tested in outcome.passed if rounded and tested.candidate.is_only(rounded.plan)]
        if not plain or plain[-1].candidate is slower.tested.candidate:
            return slower
        return finished if (finished := self.finish(plain[-1])).tested.holds else slower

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
        builder, candidate = self.scorer.builder, tested.candidate
        builder.free_memory()
        check_exports(builder, candidate, self.images.batch(CHECKED_BATCH))
        built = builder.build(design_of(builder, candidate, self.activation))
        images = self.images.decoded(candidate.fast_decoding)
        outputs = as_logits(images.outputs(built.runtime, self.scorer.batch, "Testing the file"), self.activation)
        tested, levers = judged(candidate, outputs, tested.route, self.evidence), self.levers(candidate.plan or ())
        return Finished(tested, built, outputs, levers, self.time(tested, levers, built.runtime))

    def levers(self, plan: Plan) -> dict[str, Plan]:
        """By their headings. The first changes only the runtime, and each of the others adds one lever."""
        builder = self.scorer.builder
        plans: dict[str, Plan] = {builder.target.runtime: ()}
        for lever in filter(None, (lever_in(plan, kind) for kind in builder.levers)):
            plans[lever.heading] = with_lever([*plans.values()][-1], lever)
        return plans

    def time(self, tested: Tested[Candidate], levers: dict[str, Plan], shipped: Run) -> Timings:
        """A cascade's mean weighs each stage's time by the share of the images that it answers.

        Where stages gather their images, that would be too low, so whole batches are timed as they come.
        """
        trim_heap()
        stages, pixels = len(tested.candidate.stages), self.images.batch(self.scorer.batch)
        *earlier, last = levers
        is_plan, build = stages == 1 and tested.candidate.has_fallback, self.scorer.builder.runtime
        runs = {ORIGINAL: self.original} | {name: build(levers[name]) for name in (earlier if is_plan else levers)}
        if is_plan:
            seconds = time_interleaved(on_input(runs | {last: shipped}, pixels), time_limit=TIMED_SECONDS).seconds
            return Timings(seconds | {SHIPPED: seconds[last]})
        calls, images = on_input(runs, pixels), self.images.decoded(tested.candidate.fast_decoding)
        for stage in range(stages):
            calls |= on_input({str(stage): shipped}, self.one_batch(images[tested.route == stage]))
        if self.scorer.builder.target.gathers:
            batch = self.scorer.batch
            rows = np.arange(max(min(len(images), TIMED_IMAGES) // batch, 1) * batch).reshape(-1, batch) % len(images)
            calls[SHIPPED] = Sweep(shipped, [images[some].pixels() for some in rows])
        seconds = time_interleaved(calls, time_limit=TIMED_SECONDS).seconds
        mean = sum((tested.route == stage).mean() * seconds[str(stage)] for stage in range(stages))
        return Timings({SHIPPED: np.asarray(mean)} | seconds)

    def one_batch(self, images: ImageSet) -> np.ndarray:
        """Of a stage's images. If none reached it, noise stands in, which no draft is sure of."""
        batch = self.scorer.batch
        if images:
            return images.batch(batch)
        return np.random.default_rng(0).normal(0, 9, (batch, *images.preprocess.shape)).astype(np.float32)


def choose(job: Job, candidates: list[Candidate], evidence: Evidence) -> tuple[Outcome[Candidate], Finished]:
    """Picks the model to ship."""
    min_speedup = job.request.min_speedup
    job.notes.extend(class_notes(job.splits, evidence, has_budget=not min_speedup))
    if not any(min_speedup or evidence.allows(candidate.mild) for candidate in candidates):
        raise TersaError(" ".join(["No draft could be made, so leave out --no-fallback.", *job.notes]))
    finisher = Finisher(job.scorer, evidence, job.baseline, job.subject.activation)
    if min_speedup:
        finished = finisher.fast_enough(candidates, min_speedup)
        return Outcome([], [finished.tested]), finished
    notice(f"Testing the candidates, the mildest first, on {len(evidence.images):,} unseen images")
    outcome = certify(candidates, evidence)
    return outcome, finisher.fastest(outcome)

"""`tersa.speedup`, from the user's model to a certified file."""

import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tersa.adapt.classes import Classes
from tersa.certify.budget import named_limits
from tersa.certify.classes import MILD
from tersa.certify.copies import check_reading
from tersa.certify.evidence import Evidence
from tersa.certify.labels import read_labels
from tersa.certify.review import Review
from tersa.certify.sample import draw_sample, listing_of
from tersa.certify.sequence import Outcome, certify
from tersa.data.images import Pictures
from tersa.deploy.atomic import check_destination, check_not_input, keeping_work, locked
from tersa.deploy.folder import DEFAULT_TARGET
from tersa.deploy.modules import timed_original
from tersa.deploy.result import Result, write_result
from tersa.deploy.targets import find_target
from tersa.errors import TersaError
from tersa.jobs.speedup import options
from tersa.jobs.speedup.candidates import Candidate, Stage, drafts_alone, one_stage
from tersa.jobs.speedup.cascade.drafts import Drafter, Student
from tersa.jobs.speedup.cascade.order import cascades
from tersa.jobs.speedup.decoding import with_reduced_decoding
from tersa.jobs.speedup.drafting import class_notes, make_drafts
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.finish import NOISE, Finished, Finisher
from tersa.jobs.speedup.preparation import Preparation
from tersa.jobs.speedup.reference import OriginalOutputs
from tersa.jobs.speedup.result import checked_result, finished_result, not_alone
from tersa.jobs.speedup.search.resolution import with_lower_resolutions
from tersa.jobs.speedup.search.scorer import Aim, Found, Scorer
from tersa.jobs.speedup.tiers import find_tier
from tersa.jobs.speedup.work import Work
from tersa.kinds import Model, model_options, resolve
from tersa.kinds.origin import origin_of
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_parameters
from tersa.models.bit_depth import read_pixel_range
from tersa.models.devices import find_device, torch_threads
from tersa.models.preprocess import Preprocess
from tersa.options import Statistics, check_batch_and_threads, check_ranges
from tersa.progress import notice, showing_progress
from tersa.report.calls import Call
from tersa.resources import default_threads
from tersa.tasks import introduced

DECISION_AIM = 2.0  # the share of the budget that the search goes up to; labels or a later stage can make up for some
BYTES_PER_PARAMETER = 9  # in the saved folder: int8, and float32 twice


def speedup(
    model_or_name: Model,
    images: Pictures | None = None,
    max_drop: float | None = None,
    *,
    labels: str | os.PathLike[str] | None = None,
    folder_labels: bool = True,
    near_copies: str | None = None,
    task: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Classes | None = None,
    image_size: int | None = None,
    mean: Statistics = None,
    std: Statistics = None,
    check: bool = False,
    target: str = DEFAULT_TARGET,
    pixel_range: str | float | Sequence[float] | None = None,
    max_distance: float | None = None,
    min_cosine: float | None = None,
    min_neighbours: float | None = None,
    min_recall: float | None = None,
    min_speedup: float | None = None,
    batch: int = 1,
    reducer: str | None = None,
    draft: "bool | Model" = True,
    fallback: bool = True,
    recover: float | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    preprocess: Preprocess | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Result:
    """The fastest form of an image model that is certified within a budget, on this machine and at this batch size.

    A classifier's budget is `max_drop`, in points of top-1, and 1 by default. A changed answer counts as lost, unless
    the table `labels`, or with `folder_labels` the folder, says otherwise. An embedding's budget is `max_distance`,
    0.01 by default, or else `min_cosine`, `min_neighbours` and `min_recall`.
    With `min_speedup` in their place, it is the most accurate form that is so many times as fast.
    `near_copies` is "keep" if future images will look like these, as from a fixed camera, or "merge" if they will not.
    `task` says what the outputs mean. For multilabel, regression and segment, `max_drop` is in flips, and in points of
    R² and of mean IoU.
    `weights` is a checkpoint for the named architecture. `classes` names the outputs, or makes CLIP a classifier.
    `target` is the runtime that the model is made for, and timed and certified in.
    With `check`, nothing is searched, and the report has only the model's tier and task.
    `draft` is a small model to answer the easy images, which trains for `recover` minutes. False gives one stage.
    With no `fallback`, the draft ships alone if it is certified, and otherwise nothing does.
    `device` is where the original runs and the draft trains. By default it is the target's.
    With `output`, the folder is checked before the search and saved after it, and `resume` keeps what still holds.
    """
    call, started = Call(speedup, dict(locals())), time.monotonic()
    limits = named_limits(call.arguments)
    check_ranges(seed=(seed, math.inf))
    check_reading(near_copies)
    options.check_method(reducer, draft, fallback, recover, images)
    options.check_min_speedup(min_speedup, bool(limits))
    check_batch_and_threads(batch, threads)
    of_model = model_options(call.arguments)
    folder = None if output is None or check else Path(output)
    levels = read_pixel_range(pixel_range)
    if resume and not folder and not check:
        raise TersaError("To resume, give the output folder of the earlier run.")
    runtime = find_target(target)
    place, threads = find_device(runtime.prepare(device)), threads or default_threads()

    with locked(folder) if folder else nullcontext(), showing_progress(progress), torch_threads(threads):
        listed = listing_of(images)
        kind = resolve(model_or_name, preprocess, **of_model)
        draft_kind = None if isinstance(draft, bool) else resolve(draft)
        inputs = kind.paths + (draft_kind.paths if draft_kind else ())
        if folder:
            check_not_input(folder, inputs)
            force = options.check_output(folder, resume, force, runtime)
        tier = find_tier(kind)
        meaning = introduced(tier.spec, task)
        tolerance = meaning.tolerance(limits)
        notice(f"Tier {tier.number}. {tier.explanation}")
        if check:
            return checked_result(kind.name, tier, meaning)
        # The saved model states the task that it was certified for.
        stated = {"task": meaning.name, "labels": meaning.labels}
        tier = tier.stated(**stated, preprocess=meaning.spec.preprocess.with_range(levels))
        meaning = type(meaning)(tier.original.spec, meaning.basis)
        options.check_tier(tier, runtime, reducer, fallback)
        batch = options.served_batch(batch, tier)
        if folder:
            check_destination(folder, force, BYTES_PER_PARAMETER * count_parameters(meaning.spec))
        one_stage_only, no_draft = options.cascade_limits(meaning, runtime, draft, fallback, tolerance)
        student = Student.of(draft_kind) if draft_kind else None

        origin = origin_of(kind, tier.original)
        work = Work(origin.probe, folder, resume)
        if len(meaning.spec.output_shape) > 1:  # each task keeps its own sample of a map
            work = work.within(meaning.name)
        sample = draw_sample(listed, meaning, seed, folder_labels)
        table = None if labels is None else read_labels(Path(labels), sample)
        notes = tier.notes + sample.caveats + ([f"There is no draft. {no_draft}"] if no_draft and recover else [])
        for note in filter(None, [(table.table if table else sample.listed).source, *sample.notes, *notes]):
            notice(note)
        with work.starting():
            preparation = Preparation(meaning, tolerance, near_copies, seed, not min_speedup, notes)
            backend_for = partial(tier.backend, threads=threads, target=runtime)
            prepared = preparation.run(sample, table, OriginalOutputs(tier.original, place, work, backend_for))

        splits, budget, served = prepared.splits, prepared.budget, find_device(runtime.device)
        machine = describe_machine(served, threads)
        scorer = Scorer(prepared.backend, budget, splits.held_back, batch, work, json.dumps(machine))
        scorer.say_whether_times_hold()
        original = timed_original(tier.original, served)
        original_time = scorer.time("the original, bare", lambda: original)
        if prepared.hopeless and fallback:
            found = Found([scorer.trial(prepared.backend.exact)])
            candidates = one_stage(scorer, found.pareto_front)
        else:
            drafter, drafts = Drafter(scorer, meaning, recover, seed, notes, place), list[Stage]()
            if not no_draft:
                drafts, splits = make_drafts(drafter, student, splits, prepared.reference)
            spent = MILD if splits.overlooks_a_class(budget) else DECISION_AIM if meaning.drafts else 1
            aim = Aim(spent, NOISE * original_time / min_speedup if min_speedup else math.inf)
            found = tier.search(scorer, aim, reducer) if fallback else Found([])
            found = with_lower_resolutions(found, scorer, aim) if meaning.resizes else found
            candidates = _ordered(scorer, found, drafts, one_stage_only)
            candidates = candidates if min_speedup else with_reduced_decoding(candidates, scorer)

        evidence = Evidence.of(splits.calibration, budget)
        notes += class_notes(splits, evidence, has_budget=not min_speedup)
        if not any(min_speedup or evidence.allows(candidate.mild) for candidate in candidates):
            raise TersaError(" ".join(["No draft could be made, so leave out --no-fallback.", *notes]))
        finisher = Finisher(scorer, evidence, original, original_time, tier.activation, tier.signature)
        outcome, finished = _choose(candidates, finisher, min_speedup)
        review = Review(meaning, sample.listed, evidence.images, outcome.review, table)
        if not (fallback or min_speedup or (outcome.passed and finished.tested.holds)):
            raise not_alone(finished, review, call)

        with keeping_work(work.folder if folder else None):
            findings = Findings(
                tier, meaning, sample, prepared, splits, evidence, scorer, found, outcome, finished, min_speedup
            )
            facts = {"model": kind.name, "machine": machine, "seed": seed, "seconds": round(time.monotonic() - started)}
            facts["near_copies"] = near_copies
            facts["resized"] = list(meaning.spec.preprocess.crop) if image_size else None
            result = finished_result(findings, facts, notes, no_draft, review, origin, call, inputs)
            if folder:
                write_result(result, folder, force)
    return result


def _ordered(scorer: Scorer, found: Found, drafts: list[Stage], one_stage_only: bool) -> list[Candidate]:
    """The candidates, from the mildest to the fastest. With no plan to fall back on, each is a draft alone."""
    if not found.trials:
        return drafts_alone(scorer, drafts)
    return one_stage(scorer, found.pareto_front) if one_stage_only else cascades(scorer, found.pareto_front, drafts)


def _choose(
    candidates: list[Candidate], finisher: Finisher, min_speedup: float | None
) -> tuple[Outcome[Candidate], Finished]:
    """Picks the model to ship."""
    if min_speedup:
        finished = finisher.fast_enough(candidates, min_speedup)
        return Outcome([], [finished.tested]), finished
    notice(f"Testing the candidates, the mildest first, on {len(finisher.images):,} unseen images")
    outcome = certify(candidates, finisher.evidence)
    return outcome, finisher.fastest(outcome)

"""`tersa.speedup`, from the user's model to a certified file."""

import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from tersa.adapt.classes import Classes
from tersa.data.listing import Listing
from tersa.deploy.atomic import check_destination, check_not_input, keeping_work, locked
from tersa.deploy.devices import find_device, torch_threads
from tersa.deploy.folder import DEFAULT_TARGET
from tersa.deploy.modules import CompiledOriginal, original_run
from tersa.deploy.result import Result, write_result
from tersa.deploy.targets import find_target
from tersa.errors import TersaError
from tersa.jobs.calls import Call
from tersa.jobs.speedup import options
from tersa.jobs.speedup.candidates import Candidate, Stage, drafts_alone, one_stage
from tersa.jobs.speedup.cascade.drafts import Drafter, Student
from tersa.jobs.speedup.cascade.order import cascades
from tersa.jobs.speedup.cascade.rare import Coverage
from tersa.jobs.speedup.certify import Outcome, certify, test
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.finish import NOISE, Finished, Finisher
from tersa.jobs.speedup.labels import read_labels, with_labels
from tersa.jobs.speedup.origin import origin_of
from tersa.jobs.speedup.reference import with_original
from tersa.jobs.speedup.result import checked_result, finished_result, not_alone
from tersa.jobs.speedup.review import Review
from tersa.jobs.speedup.sample import Images, draw_sample, most_images, with_sample_photos
from tersa.jobs.speedup.search.resolution import with_lower_resolutions
from tersa.jobs.speedup.search.scorer import Aim, Found, Scorer
from tersa.jobs.speedup.splits import arranged, split
from tersa.jobs.speedup.tiers import find_tier
from tersa.jobs.speedup.work import Work
from tersa.kinds import Model, model_options, resolve
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_parameters
from tersa.models.bit_depth import read_pixel_range
from tersa.models.preprocess import Preprocess
from tersa.options import Statistics, check_batch_and_threads
from tersa.progress import notice, showing_progress
from tersa.resources import default_threads
from tersa.tasks import introduced
from tersa.tasks.base import Tolerance

# The share of the budget that the search goes up to. Labels or a later stage can make up for some of a decision's.
DECISION_AIM, RARE_CLASS_AIM = 2.0, 0.1
RECALL_BELOW_NEIGHBOURS = 0.1  # by default, so that one option loosens both
BYTES_PER_PARAMETER = 9  # in the saved folder: int8, and float32 twice


def speedup(
    model_or_name: Model,
    images: Images = None,
    max_drop: float = 1.0,
    *,
    labels: str | os.PathLike[str] | None = None,
    task: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Classes | None = None,
    image_size: int | None = None,
    mean: Statistics = None,
    std: Statistics = None,
    check: bool = False,
    target: str = DEFAULT_TARGET,
    pixel_range: str | float | Sequence[float] | None = None,
    min_cosine: float = 0.97,
    min_neighbours: float = 0.9,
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

    A classifier's budget is `max_drop`, in points of top-1. A changed answer counts as lost, unless the folder or the
    table `labels` says otherwise. An embedding's budget is `min_cosine`, `min_neighbours` and `min_recall`.
    With `min_speedup` in their place, it is the most accurate form that is so many times as fast.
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
    options.check_ranges(max_drop=(max_drop, 100), min_cosine=(min_cosine, 1), min_neighbours=(min_neighbours, 1))
    options.check_ranges(min_recall=(min_recall or 0, 1), seed=(seed, math.inf))
    options.check_method(reducer, draft, fallback, recover, images)
    options.check_min_speedup(min_speedup, (max_drop, min_cosine, min_neighbours, min_recall) != (1, 0.97, 0.9, None))
    check_batch_and_threads(batch, threads)
    of_model = model_options(call.arguments)
    folder = None if output is None or check else Path(output)
    levels = read_pixel_range(pixel_range)
    recall = max(round(min_neighbours - RECALL_BELOW_NEIGHBOURS, 6), 0) if min_recall is None else min_recall
    tolerance = Tolerance(max_drop, min_cosine, min_neighbours, recall)
    if resume and not folder and not check:
        raise TersaError("To resume, give the output folder of the earlier run.")
    runtime = find_target(target)
    place, threads = find_device(runtime.prepare(device)), threads or default_threads()

    with locked(folder) if folder else nullcontext(), showing_progress(progress), torch_threads(threads):
        listed = Listing(Path(images)) if isinstance(images, str | os.PathLike) else images  # before a download
        kind = resolve(model_or_name, preprocess, **of_model)
        draft_kind = None if isinstance(draft, bool) else resolve(draft)
        inputs = kind.paths + (draft_kind.paths if draft_kind else ())
        if folder:
            check_not_input(folder, inputs)
            force = options.check_output(folder, resume, force, runtime)
        tier = find_tier(kind)
        meaning = introduced(tier.spec, task)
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
        one_stage_only, no_draft = options.cascade_limits(meaning, runtime, draft, fallback, max_drop)
        student = Student.of(draft_kind) if draft_kind else None

        origin = origin_of(kind, tier.original)
        work = Work(origin.probe, folder, resume)
        if len(meaning.spec.output_shape) > 1:  # each task keeps its own sample of a map
            work = work.within(meaning.name)
        history = work.history()
        sample = with_sample_photos(draw_sample(listed, meaning, seed, history.seen), meaning)
        sample, history = arranged(sample, history, seed)
        table = None if labels is None else read_labels(Path(labels), sample, meaning)
        notes = tier.notes + ([f"There is no draft. {no_draft}"] if no_draft and recover else [])
        for note in filter(None, [(table.table if table else sample.listed).source, *sample.notes, *notes]):
            notice(note)
        backend, served = tier.backend(sample.images, threads, runtime), find_device(runtime.device)
        machine = describe_machine(served, threads)
        work.start(history)

        sample = with_original(sample, tier.original, meaning, place, backend, work)
        sample = with_labels(sample, table)
        splits = split(sample)
        budget = meaning.budget(tolerance, splits.held_back.original, notes)
        if not budget.can_fail(splits.held_back.original):
            warning = "This budget is so wide that no model could fail it, so it protects nothing."
            notes.append(warning)
            notice(warning, always=True)
        coverage = Coverage.of(meaning, sample.own)
        notes += coverage.notes(meaning.labels or (), most_images(meaning))

        scorer = Scorer(backend, budget, splits.held_back, batch, work, json.dumps(machine))
        scorer.say_whether_times_hold()
        spent = RARE_CLASS_AIM if coverage.overlooked else DECISION_AIM if meaning.drafts else 1
        original = (original_run if served.type == "cpu" else CompiledOriginal)(tier.original, served)
        original_time = scorer.time("the original", lambda: original)
        aim = Aim(spent, NOISE * original_time / min_speedup if min_speedup else math.inf)
        found = tier.search(scorer, aim, reducer) if fallback else Found([])
        found = with_lower_resolutions(found, scorer, aim) if meaning.resizes else found
        drafts = list[Stage]()
        if not no_draft:
            drafts, splits = Drafter(scorer, meaning, recover, seed, notes, place).run(sample, coverage, student)
        if not fallback:
            candidates = drafts_alone(scorer, drafts)
        elif one_stage_only:
            candidates = one_stage(scorer, found.pareto_front)
        else:
            candidates = cascades(scorer, found.pareto_front, drafts)
        if not candidates:
            raise TersaError(" ".join(["No draft could be made, so leave out --no-fallback.", *notes]))

        finisher = Finisher(scorer, splits.calibration, original, original_time, tier.activation, tier.signature)
        outcome, finished = _choose(candidates, finisher, min_speedup, certifies=bool(sample.own))
        review = Review(meaning, sample, splits.calibration, outcome.review, table)
        if not (fallback or min_speedup or (outcome.passed and finished.certificate.certified)):
            raise not_alone(finished, review, call)

        with keeping_work(work.folder if folder else None):
            findings = Findings(
                tier, meaning, sample, splits, scorer, found, candidates, outcome, finished, min_speedup
            )
            facts = {"model": kind.name, "machine": machine, "seed": seed, "seconds": round(time.monotonic() - started)}
            facts["resized"] = list(meaning.spec.preprocess.crop) if image_size else None
            result = finished_result(findings, facts, notes, no_draft, review, origin, call, inputs)
            if folder:
                write_result(result, folder, force)
    return result


def _choose(
    candidates: list[Candidate], finisher: Finisher, min_speedup: float | None, certifies: bool
) -> tuple[Outcome, Finished]:
    """Picks the model to ship. Sample photos certify nothing, so with those it is the mildest."""
    images, budget = finisher.images, finisher.scorer.budget
    if min_speedup:
        finished = finisher.fast_enough(candidates, min_speedup)
        return Outcome([], [finished.tested]), finished
    if certifies:
        notice(f"Testing the candidates, the mildest first, on {len(images):,} unseen images")
        outcome = certify(candidates, images, budget)
    else:
        outcome = Outcome([], [test(candidates[0], images, budget)])
    return outcome, finisher.fastest(outcome)

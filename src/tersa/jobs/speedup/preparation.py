"""All that comes before the search. Whatever would make a certificate worthless, or impossible, shows here."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tersa.certify.budget import Budget
from tersa.certify.classes import MILD
from tersa.certify.history import History
from tersa.certify.images import ImageSet
from tersa.certify.labels import GivenLabels, read_labels
from tersa.certify.sample import Offer, Sample
from tersa.certify.shortfall import could_gain_enough, expected_shortfall, shortfall_of
from tersa.certify.splits import Splits, split, with_table
from tersa.deploy.folder import Origin
from tersa.jobs.speedup.cascade.drafts import Drafter, Student
from tersa.jobs.speedup.cascade.teacher import Teacher
from tersa.jobs.speedup.drafting import Drafting, plan_drafts, with_answered_training
from tersa.jobs.speedup.options import cascade_limits, served_batch
from tersa.jobs.speedup.reference import OriginalOutputs
from tersa.jobs.speedup.request import Request
from tersa.jobs.speedup.searching import DECISION_AIM, NOISE, Scope
from tersa.jobs.speedup.subject import Subject
from tersa.kinds.origin import origin_of
from tersa.measure.machine import describe_machine
from tersa.models.devices import find_device
from tersa.models.spec import Run
from tersa.progress import notice
from tersa.report.verdict import Report, shortfall_lines
from tersa.search.builder import Builder
from tersa.search.scorer import Aim, Scorer
from tersa.search.work import Work


@dataclass(frozen=True)
class Job:
    """What the later steps start from."""

    request: Request
    subject: Subject
    origin: Origin
    sample: Sample
    table: GivenLabels | None
    splits: Splits
    reference: OriginalOutputs
    scorer: Scorer
    scope: Scope
    drafting: Drafting | None
    no_draft: str  # why there can be none
    baseline: Run  # the original, as the target times it
    notes: list[str]  # for the report


def prepare(request: Request, subject: Subject, offer: Offer) -> Job:
    """Draws and splits the images, runs the original on them, and checks their labels."""
    one_stage, no_draft = cascade_limits(request, subject)
    student = Student.of(subject.draft, subject.task) if subject.draft else None
    origin = origin_of(subject.kind, subject.original)
    work = Work(origin.probe, request.folder, request.resume)
    if len(subject.task.spec.output_shape) > 1:  # each task keeps its own sample of a map
        work = work.within(subject.task.name + subject.task.sampling)
    sample = offer.drawn(request.seed, request.target.decoding())
    table = None if request.labels is None else read_labels(Path(request.labels), sample)
    sample = with_table(sample, table)
    notes = subject.notes + sample.caveats + [f"There is no draft. {no_draft}"] * bool(no_draft and request.recover)
    for note in filter(None, [(table.table if table else sample.listed).source, *sample.notes, *notes]):
        notice(note)

    with work.starting():
        told = len(sample.notes)
        splits, reference, builder = _split(request, subject, sample, work)
        scorer = _scorer(request, subject, builder, notes)
        drafter = Drafter(scorer, Teacher(scorer, reference, request.device), request.recover, request.seed, notes)
        drafting, splits = (None, splits) if no_draft else plan_drafts(drafter, student, splits)
        splits, lacking = _checked(request, sample, table, splits, reference, scorer.budget)
        for note in sample.notes[told:]:
            notice(note)

    hopeless = lacking and request.fallback and not request.min_speedup
    if hopeless and drafting and could_gain_enough(splits.calibration, scorer.budget):
        notice("On true labels, a draft that beats the original could still be certified, so one is tried", always=True)
    elif hopeless:
        drafting = None
    drafting, splits = with_answered_training(drafting, splits)
    builder.training = splits.training
    baseline = _baseline(scorer, subject)
    aim = _aim(request, subject, splits, scorer, baseline)
    has_budget, calibrating = not request.min_speedup, len(splits.calibration)
    labels = splits.labels_of(splits.held_back, scorer.budget)
    scope = Scope(
        aim, hopeless, one_stage, request.fallback, has_budget, splits.labelled, calibrating, labels, request.plain_int8
    )
    return Job(
        request, subject, origin, sample, table, splits, reference, scorer, scope, drafting, no_draft, baseline, notes
    )


def machine_of(request: Request) -> dict[str, Any]:
    """Describes where the model will be timed."""
    return describe_machine(find_device(request.target.device), request.threads)


def _baseline(scorer: Scorer, subject: Subject) -> Run:
    """A canvas is larger than most of the original's own inputs, so there the original is timed on a part of it."""
    run, (height, width) = scorer.baseline[1], subject.usual_size
    is_usual = subject.usual_size == subject.original.spec.preprocess.crop
    return run if is_usual else lambda pixels: run(pixels[..., :height, :width])


def _split(request: Request, subject: Subject, sample: Sample, work: Work) -> tuple[Splits, OriginalOutputs, Builder]:
    """Of the parts, only the held-back one has the original's outputs yet."""

    def exported(images: ImageSet) -> Run:
        builder = builder_for(images)
        return builder.runtime(builder.exact)

    def builder_for(images: ImageSet) -> Builder:
        model = subject.original, subject.vit, subject.task
        return Builder(*model, request.target, images, request.threads, work, subject.network, request.device)

    reference = OriginalOutputs(subject.original, request.device, work, exported)
    history = History.read(work.folder)
    reference.check_kept(sample.images, subject.task)
    splits, history = split(sample, reference, history, request.seed, request.near_copies)
    history.write(work.folder)

    builder = builder_for(splits.held_back)
    builder.runtime(builder.exact)  # a model that cannot be exported fails before the long work
    reference = replace(reference, exported=lambda _: builder.runtime(builder.exact))
    builder.images = splits.held_back.answered_by(reference)
    return replace(splits, held_back=builder.images), reference, builder


def _scorer(request: Request, subject: Subject, builder: Builder, notes: list[str]) -> Scorer:
    budget = subject.task.budget(subject.tolerance, builder.images.original, notes)
    if not budget.can_fail(builder.images.original):
        notes.append("This budget is so wide that no model could fail it, so it protects nothing.")
        notice(notes[-1], always=True)
    batch, machine = served_batch(request, subject), json.dumps(machine_of(request))
    scorer = Scorer(builder, budget, batch, machine, request.call.arguments)
    scorer.say_whether_times_hold()
    return scorer


def _aim(request: Request, subject: Subject, splits: Splits, scorer: Scorer, baseline: Run) -> Aim:
    spent = MILD if splits.overlooks_a_class(scorer.budget) else DECISION_AIM if subject.task.decides else 1
    if not request.min_speedup:
        return Aim(spent, math.inf)
    return Aim(spent, NOISE * scorer.original_time(baseline) / request.min_speedup)


def _checked(
    request: Request,
    sample: Sample,
    table: GivenLabels | None,
    splits: Splits,
    reference: OriginalOutputs,
    budget: Budget,
) -> tuple[Splits, bool]:
    """Runs the original on the calibration set. Also returns whether that is too small to certify anything."""

    def announce(shortfall: Report | None) -> None:
        if shortfall and not request.min_speedup:
            notice(" ".join(shortfall_lines(shortfall)), always=True)

    # The held-back images tell at once, but only the calibration set can tell for sure.
    expected = None if splits.sample_photos else expected_shortfall(splits.held_back, splits.calibration, budget)
    announce(expected)
    calibration = splits.calibration.checked(reference, table, budget, sample.notes)
    reference.check_varied()
    found = shortfall_of(calibration, budget)
    announce(None if expected else found)
    return replace(splits, calibration=calibration), bool(found)

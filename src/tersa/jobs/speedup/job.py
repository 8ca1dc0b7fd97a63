"""`tersa.speedup`, from the user's model to a certified file."""

import os
import time
from collections.abc import Sequence
from typing import Any

from tersa.certify.evidence import Evidence
from tersa.certify.sample import Offer, examples_of, listing_of
from tersa.data.images import Pictures
from tersa.deploy.result import Result
from tersa.jobs.speedup.choices import Choices
from tersa.jobs.speedup.drafting import make_drafts
from tersa.jobs.speedup.findings import Findings
from tersa.jobs.speedup.finish import choose
from tersa.jobs.speedup.options import check_options
from tersa.jobs.speedup.outline import outline
from tersa.jobs.speedup.preparation import prepare
from tersa.jobs.speedup.request import Request
from tersa.jobs.speedup.result import checked_result, saved_result
from tersa.jobs.speedup.searching import order, search
from tersa.jobs.speedup.subject import import_subject
from tersa.kinds import Model, takes_model_options
from tersa.progress import notice, whole_job
from tersa.report.calls import Call
from tersa.report.choices import plan_lines
from tersa.targets import DEFAULT_TARGET


@takes_model_options
def speedup(
    model_or_name: Model,
    images: Pictures | None = None,
    max_drop: float | None = None,
    *,
    labels: str | os.PathLike[str] | None = None,
    folder_labels: bool = True,
    masks: str | os.PathLike[str] | None = None,
    ignore: int | None = None,
    reduce_labels: bool | None = None,
    near_copies: str | None = None,
    check: bool = False,
    target: str = DEFAULT_TARGET,
    pixel_range: str | float | Sequence[float] | None = None,
    max_distance: float | None = None,
    min_cosine: float | None = None,
    min_neighbours: float | None = None,
    min_recall: float | None = None,
    min_speedup: float | None = None,
    min_score: float | None = None,
    batch: int = 1,
    reducer: str | None = None,
    draft: "bool | Model" = True,
    fallback: bool = True,
    plain_int8: bool = False,
    recover: float | None = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
    **described: Any,
) -> Result:
    """The fastest form of an image model that is certified within a budget, on this machine and at this batch size.

    A classifier's budget is `max_drop`, in points of top-1, and 1 by default. A changed answer counts as lost, unless
    the table `labels`, or with `folder_labels` the folder, says otherwise. An embedding's budget is `max_distance`,
    0.01 by default, or else `min_cosine`, `min_neighbours` and `min_recall`.
    With `min_speedup` in their place, it is the most accurate form that is so many times as fast.
    `near_copies` is "keep" if future images will look like these, as from a fixed camera, or "merge" if they will not.
    `task` says what the outputs mean. For multilabel, regression and segment, `max_drop` is in flips, and in points of
    R² and of mean IoU. True masks and values count as labels, and `masks`, `ignore` and `reduce_labels` are as for
    `evaluate`. For a detector it is in points of mAP50, and `min_score` is the score from which you use a box.
    `weights` is a checkpoint for the named architecture. `classes` names the outputs, or makes CLIP a classifier.
    `resize`, `crop`, `mean` and their like each change a part of the preprocessing, and `preprocess` all of it.
    `target` is the runtime that the model is made for, and timed and certified in.
    With `check`, nothing is searched, and the report has only the model's tier, its task and the plan.
    `draft` is a small model to answer the easy images, which trains for `recover` minutes. False gives one stage.
    With no `fallback`, the draft ships alone if it is certified, and otherwise nothing does.
    With `plain_int8`, the model is only rounded.
    `device` is where the original runs and the draft trains. By default it is the target's.
    With `output`, the folder is checked before the search and saved after it, and `resume` keeps what still holds.
    """
    request = Request.of(Call(speedup, dict(locals())))
    with request.running(), whole_job() as bar:
        listed = None if images is None else listing_of(images)
        subject = import_subject(request, examples_of(listed))
        offer = Offer.of(listed, subject.task)
        check_options(request, subject)
        expected = outline(request, subject, offer)
        plan = expected.described(time.monotonic() - request.started)
        if check:
            return checked_result(subject, plan)
        for line in plan_lines(plan):
            notice(line)
        bar.expect(expected.seconds)

        job = prepare(request, subject, offer)  # which splits the images, and sets the calibration set aside
        bar.finish("prepare")
        drafts = make_drafts(job.drafting, job.splits)
        bar.finish("drafts")
        found = search(job.scorer, job.scope, drafts)
        candidates = order(job.scorer, job.scope, found, drafts)
        bar.finish("search")
        evidence = Evidence.of(job.splits.calibration, job.scorer.budget)
        outcome, finished = choose(job, candidates, evidence)
        choices = Choices(job, evidence, candidates, drafts, finished).rows() if job.splits.calibration.own else []
        return saved_result(Findings(job, evidence, drafts, found, outcome, finished, choices, plan))

"""What the job will try, what its images can certify, and how long it will take, from a few seconds' probe."""

import math
import statistics
import time
import timeit
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tersa.adapt.detectors.detr import decoder_layers
from tersa.adapt.running import original_run
from tersa.certify.bounds import Certificate
from tersa.certify.classes import even_share_by_chance
from tersa.certify.images import ImageSet
from tersa.certify.sample import Offer
from tersa.certify.splits import PartSizes, part_sizes
from tersa.data.samples import sample_crops
from tersa.deploy.resume import work_folder
from tersa.errors import UnreadableImage
from tersa.graph.saving import session_of
from tersa.graph.writer import Writer
from tersa.jobs.speedup.cascade.distil import MOST_VIEWS
from tersa.jobs.speedup.cascade.drafts import (
    DEFAULT_MINUTES,
    IMAGENET_CLASSES,
    LABELLED_SHARES,
    LABELLING_SHARE,
    SHARES,
)
from tersa.jobs.speedup.cascade.views import MOST_MIXED
from tersa.jobs.speedup.options import cascade_limits
from tersa.jobs.speedup.request import Request
from tersa.jobs.speedup.subject import Subject
from tersa.measure.operations import count_parameters
from tersa.models.devices import find_device
from tersa.models.outputs import is_finite
from tersa.models.spec import Run
from tersa.report.verdict import BOUNDS

PROBE_IMAGES, PROBE_SECONDS = 16, 2.5
PIXELS_PER_SECOND = 3e6  # that the default draft learns from, on each thread
MATRIX_SIDE = 768
BESIDE_PRODUCTS, MOST_GAIN = 1.3, 0.3  # an export's time: of its products' own, and of PyTorch's at the least
INT8_TIME = 0.4  # of the original's
# What each step took in the suite: some seconds, so many runs of the original, and seconds per 100M parameters.
COSTS = {
    "export and int8": (14, 40, 14),
    "guards": (16, 80, 0),
    "search of tokens": (30, 1700, 0),
    "brief search of tokens": (30, 800, 0),
    "search of int8": (20, 700, 0),
    "search of sizes": (80, 250, 100),
    "search behind a sure draft": (10, 0, 0),
    "resumed search": (15, 400, 0),
    "compilation": (400, 0, 0),  # for a GPU; it was timed only on a CPU
    "file": (22, 60, 25),
}
# The runs of the original that the test and the report take, for each calibration image.
TEST_BEHIND_A_DRAFT, TEST_OF_PLANS = 0.9, 2.4


@dataclass(frozen=True)
class Probe:
    outputs: np.ndarray  # the original's, on a few of the images
    running: float  # seconds for an image
    reading: float


@dataclass(frozen=True)
class Outline:
    tries: list[str]
    sizes: PartSizes
    narrowest: dict[str, float]  # the limits that a model which changes nothing could meet, by keyword
    supported: bool  # whether it could meet the user's own
    could_gain: bool  # whether labels could show a draft to be more accurate than the original
    seconds: dict[str, float]  # by step

    def described(self, elapsed: float) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("tries", "narrowest", "supported", "could_gain")}
        return facts | {"images": self.sizes._asdict(), "minutes": (elapsed + sum(self.seconds.values())) / 60}


def outline(request: Request, subject: Subject, offer: Offer) -> Outline:
    """It counts every image as different, and assumes that a draft will answer most of them."""
    task, probe, has_draft = subject.task, _probe(request, subject, offer), not cascade_limits(request, subject)[1]
    budget: Any = task.budget(subject.tolerance, probe.outputs, [])
    sizes = part_sizes(*offer.counts, budget.allowed_changes(probe.outputs) if has_draft else 0)
    classes = len(task.classes or ()) or task.spec.detects * len(task.labels or ())
    if classes and not even_share_by_chance(sizes.held_back + sizes.training, classes):
        sizes = part_sizes(*offer.counts, 0)

    conditions = budget.conditions(probe.outputs, probe.outputs, task.unlabelled(len(probe.outputs)))
    unchanged = Certificate([replace(one, losses=np.zeros(max(sizes.calibration, 1))) for one in conditions])
    labelled = offer.is_labelled or (request.labels is not None and not task.decides)
    guarded = sizes.training > 0 and not task.decides
    searches = unchanged.certified or bool(request.min_speedup)
    trains = sizes.training > 0 and request.recover != 0 and (searches or guarded or not request.fallback)

    tries = [] if not (searches or trains) else [request.target.rounding]
    if searches and request.fallback and not (request.plain_int8 or (trains and guarded and labelled)):
        tries += ["fewer tokens"] * (subject.tier < 3 and not subject.fitted) + ["a lower resolution"] * task.resizes
        tries += ["fewer decoder layers"] * (decoder_layers(subject.original.module) > 1)
    borrowed = has_draft and searches and (task.spec.outputs == IMAGENET_CLASSES or subject.draft is not None)
    tries += ["a draft"] * (trains or borrowed)
    work = _Work(request, subject, sizes, probe, searches, trains, labelled)
    return Outline(tries, sizes, _limits(unchanged), unchanged.certified, guarded and labelled, work.seconds())


def _limits(certificate: Certificate) -> dict[str, float]:
    limits = dict[str, float]()
    for condition in certificate.conditions:
        if keyword := BOUNDS[condition.figure].keyword:
            limits[keyword] = max(condition.bound, limits.get(keyword, 0))
    kept = {BOUNDS[one.figure].keyword for one in certificate.conditions if one.complement}
    rounded = {name: float(f"{loss:.2g}") for name, loss in limits.items()}
    return {name: round(1 - loss, 6) if name in kept else loss for name, loss in rounded.items()}


def _probe(request: Request, subject: Subject, offer: Offer) -> Probe:
    preprocess, pictures, reading = subject.task.spec.preprocess, list[np.ndarray](), [0.0]
    listed = offer.pools[-1].pictures if offer.pools else []
    for picture in listed[:: math.ceil(len(listed) / PROBE_IMAGES) or 1]:
        started = time.perf_counter()
        try:
            pictures.append(preprocess.read(picture))
        except UnreadableImage:  # it is named when all are read
            continue
        reading.append(time.perf_counter() - started)
    if len(pictures) < 2:
        pictures += map(preprocess.from_rgb, islice(sample_crops(2).values(), 2))

    images = ImageSet.of(pictures, preprocess, scored=subject.task.scored)
    run, outputs, running = (
        original_run(subject.original, find_device(request.target.device)),
        list[np.ndarray](),
        list[float](),
    )
    while len(outputs) < len(images) and (len(outputs) < 2 or sum(running) < PROBE_SECONDS):
        started = time.perf_counter()
        outputs.append(images[[len(outputs)]].in_one_batch(run))
        running.append(time.perf_counter() - started)
    found, seconds = np.concatenate(outputs), statistics.median_low(running)
    if request.target.device == "cpu" and request.target.takes_traced:
        seconds = _once_exported(run, images.batch(1), seconds, request.threads)
    return Probe(found if is_finite(found) else np.zeros_like(found), seconds, statistics.fmean(reading))


def _once_exported(run: Run, pixels: np.ndarray, seconds: float, threads: int) -> float:
    """On some CPUs, ONNX Runtime multiplies matrices several times as fast as PyTorch does."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run(pixels)
    if not (macs := counter.get_total_flops() / 2):  # it is an ONNX file already
        return seconds
    matrix, writer = np.ones((MATRIX_SIDE, MATRIX_SIDE), np.float32), Writer.new((1, MATRIX_SIDE, MATRIX_SIDE))
    product = session_of(writer.finish(writer.op("MatMul", writer.input, matrix), None), threads)
    each = statistics.median(timeit.repeat(lambda: product(matrix[None]), number=1, repeat=25)) / MATRIX_SIDE**3
    return float(np.clip(BESIDE_PRODUCTS * macs * each, MOST_GAIN * seconds, seconds))


@dataclass(frozen=True)
class _Work:
    request: Request
    subject: Subject
    sizes: PartSizes
    probe: Probe
    searches: bool
    trains: bool
    labelled: bool

    def seconds(self) -> dict[str, float]:
        request, sizes, each = self.request, self.sizes, self.probe.running
        reading = sum(sizes) * self.probe.reading
        testing = sizes.calibration * each * (TEST_BEHIND_A_DRAFT if self.trains else TEST_OF_PLANS * self.searches)
        if request.resume and request.folder and (work_folder(request.folder) / "report.json").exists():
            again = self.cost("guards") if self.trains else self.cost("resumed search")
            return {"prepare": reading + 4, "drafts": 0, "search": again, "finish": self.cost("file")}
        teaching = INT8_TIME if self.subject.task.decides else 1  # int8 is seldom near enough for a map
        original = (sizes.held_back + sizes.calibration + teaching * sizes.training * self.trains) * each
        return {
            "prepare": reading + original + self.cost("export and int8"),
            "drafts": self.training() + self.cost("guards") if self.trains else 0,
            "search": self.search() + self.cost("compilation") * (request.target.made_for != "cpu"),
            "finish": testing + self.cost("file"),
        }

    def cost(self, step: str) -> float:
        return float(np.dot(COSTS[step], [1, self.probe.running, count_parameters(self.subject.original.spec) / 1e8]))

    def training(self) -> float:
        seconds, head = 60 * (self.request.recover or DEFAULT_MINUTES), self.subject.task.draft_head()
        shares, images = LABELLED_SHARES if self.labelled else SHARES, self.sizes.training
        every_view = MOST_VIEWS * images * head.longest_side**2 / (PIXELS_PER_SECOND * self.request.threads)
        learning = sum(min(share * seconds, every_view / 2**size) for size, share in enumerate(shares))
        views = MOST_MIXED * images * INT8_TIME * self.probe.running if head.mixes(self.labelled) else 0
        return learning + min(LABELLING_SHARE * seconds, views)

    def search(self) -> float:
        if not (self.searches and self.request.fallback) or self.request.plain_int8:
            return 0
        if self.trains and self.labelled:
            return self.cost("search behind a sure draft")
        if self.subject.tier == 3 or self.subject.fitted:
            return self.cost("search of sizes" if self.subject.task.resizes else "search of int8")
        return self.cost("brief search of tokens" if self.trains and self.subject.task.decides else "search of tokens")

"""The search for a ViT: its precision, its reducer, and how many tokens each block keeps."""

import math
import statistics
from dataclasses import replace

from tersa.deploy.folder import Precision
from tersa.jobs.speedup.backends import TOKEN_REDUCTION, Plan
from tersa.jobs.speedup.schedules import Planner, Schedule, even_schedule, feasible, probe_schedules
from tersa.jobs.speedup.search import FASTER, HARDLY_FASTER, Search, Trial, trial_key
from tersa.jobs.speedup.store import as_array, as_text
from tersa.jobs.speedup.vit_backends import ViTBackend
from tersa.models.finite import is_finite
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS
from tersa.progress import notice, track

MAX_ROUNDING_DISTORTION = 0.01  # a distortion from rounding that would hide the effect of a cut


class TokenSearch(Search):
    backend: ViTBackend
    planner: Planner

    @property
    def patches(self) -> int:
        return self.backend.vit.spec.architecture.patches

    def explore(self, reducers: list[str]) -> None:
        """The first reducer is the one to beat."""
        exact = self.start()
        self.rounded = rounded = self.add(self.backend.baseline)
        precisions: list[Precision] = (
            [rounded.plan.precision] if rounded.spent <= 1 and rounded.time <= FASTER * exact.time else []
        )
        if not rounded.spent <= 0.5 or rounded.time > HARDLY_FASTER * exact.time:
            precisions.append("fp32")
        if TOKEN_REDUCTION in self.backend.inapplicable():
            return
        # Harm is measured where it is cheapest, unless that precision's rounding hides it.
        cheap = rounded.time < exact.time and rounded.distortion < MAX_ROUNDING_DISTORTION
        precision = rounded.plan.precision if cheap else "fp32"
        self.planner = self.fit_planner(reducers[0], precision)
        for precision in precisions:
            # Which reducer is best depends on how deep the cut is, so they meet where the budget runs out.
            edge = self.bisect(self.plans(precision, reducers[0]), self.within)
            if edge and (best := self.best_reducer(reducers, edge.reduction.schedule, precision)) != reducers[0]:
                self.bisect(self.plans(precision, best), self.within)

    def within(self, trial: Trial) -> bool:
        cuts = trial.plan.reduction.schedule != self.backend.exact.reduction.schedule
        return trial.spent <= (self.spendable if cuts else 1)

    def tighten(self, spendable: float) -> None:
        self.spendable = spendable
        self.bisect(self.bisected, self.within)

    def best_reducer(self, names: list[str], schedule: Schedule, precision: Precision) -> str:
        if len(names) == 1:
            return names[0]
        trials = {}
        for name in track(names, "Comparing reducers"):
            reduction = Reduction(reducer=name, schedule=feasible(self.patches, schedule, REDUCERS[name].fewest))
            trials[name] = self.measure(Plan(precision, reduction), self.probe_images)
        self.reducers += trials.values()
        # Their times differ by a few per cent, as timings do by chance, so time gets no more weight than this.
        return min(names, key=lambda name: trials[name].distortion * trials[name].time)

    def fit_planner(self, reducer: str, precision: Precision) -> Planner:
        notice(f"Measuring what {reducer} costs at each block")
        blocks = self.backend.vit.spec.architecture.depth - 1
        fewest, whole = REDUCERS[reducer].fewest, (self.patches,) * blocks
        probes = probe_schedules(self.patches, blocks, fewest)
        # These two are only timed: they show the reducer's own cost, and the cost that no reduction removes.
        extremes = [even_schedule(self.patches, blocks, 1 - blocks / self.patches, fewest)]
        extremes.append(even_schedule(self.patches, blocks, -self.patches, fewest))
        times, harms = dict[Schedule, float](), dict[Schedule, float]()
        for schedule in track(dict.fromkeys([*extremes, whole, *probes]), "Probing blocks"):
            plan = Plan(precision, Reduction(reducer=reducer, schedule=schedule))
            if schedule == whole or schedule in probes:
                times[schedule], harms[schedule] = self.probe(plan)
            else:
                times[schedule] = self.measure(plan, 1, rounds=24).time
        return Planner.fit(self.patches, {probe: harms[probe] - harms[whole] for probe in probes}, times)

    def probe(self, plan: Plan) -> tuple[float, float]:
        """Its time and its distortion. A cut harms every target alike, so only the first to try it scores it."""
        count, own = self.probe_images, self.backend.key(plan.precision)
        first = self.store.once(
            f"cut {trial_key(replace(plan, precision='fp32'))} on {count}",
            lambda: {"outputs": self.measure(plan, count).outputs, "by": as_array(own)},
        )
        time, outputs = self.measure(plan, count if as_text(first["by"]) == own else 1).time, first["outputs"]
        return time, self.budget.distortion(self.original[:count], outputs) if is_finite(outputs) else math.inf

    def plans(self, precision: Precision, reducer: str) -> list[Plan]:
        """From mild to severe."""
        schedules = self.planner.schedules(REDUCERS[reducer].fewest)
        return [Plan(precision, Reduction(reducer=reducer, schedule=schedule)) for schedule in schedules]

    def steadied(self, trials: list[Trial]) -> list[Trial]:
        """Neighbouring plans differ by less than one timing's noise, so each is averaged with the planner's fit."""
        ratios = [trial.time / self.planner.time(trial.plan.reduction.schedule) for trial in trials]
        return [
            replace(trial, time=trial.time * math.sqrt(statistics.median(ratios) / ratio))
            for trial, ratio in zip(trials, ratios, strict=True)
        ]

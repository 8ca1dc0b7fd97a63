"""A lever is one way to make a model faster, as a frozen config. A plan is a tuple of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from tersa.models.runtime import Precision
from tersa.targets.design import Variant

if TYPE_CHECKING:
    from tersa.search.builder import Builder
    from tersa.search.scorer import Aim, Found, Scorer


@dataclass(frozen=True)
class Lever:
    """Its fields are all that its effect depends on, since a plan's `repr` is its key."""

    title: ClassVar[str]  # in reports
    precision: ClassVar[Precision | None] = None  # if all that it does is round
    lossless: ClassVar[bool] = False  # then every plan has it

    @classmethod
    def concerns(cls, builder: "Builder") -> bool:
        """If it does not, the report does not mention it."""
        return True

    @classmethod
    def obstacle(cls, builder: "Builder") -> str | None:
        """Why this model cannot have it."""
        return None

    @classmethod
    def options(cls, builder: "Builder") -> Iterator[Self]:
        """Yields its settings, from mild to severe."""
        yield cls()

    @classmethod
    def search(cls, scorer: "Scorer", found: "Found", aim: "Aim") -> "Found":
        """Adds its trials to those of the levers before it. By default it tries each option in the aim."""
        if cls.precision:  # the scorer has tried it already
            return found
        trials = []
        for start in scorer.starts(aim):
            for option in cls.options(scorer.builder):
                trials.append(scorer.trial(with_lever(start.plan, option)))
                if not aim.allows(trials[-1]):
                    break
        return found.adding(trials)

    def apply(self, variant: Variant, builder: "Builder") -> Variant:
        raise NotImplementedError

    def words(self, builder: "Builder") -> str:
        """What it adds to the phrase "the model"."""
        return ""

    def float_layers(self, builder: "Builder") -> list[str]:
        """Names those of the user's own layers that it does not round."""
        return []

    @classmethod
    def facts_without(cls, builder: "Builder") -> dict[str, Any]:
        """What a plan's row in the report has, unless its `facts` say otherwise."""
        return {}

    def facts(self, builder: "Builder") -> dict[str, Any]:
        """What it adds to a plan's row in the report."""
        return {}

    @property
    def heading(self) -> str:
        """Of its row in the table of levers."""
        return self.title


Plan = tuple[Lever, ...]  # in the order in which they apply
Kind = TypeVar("Kind", bound=Lever)


def with_lever(plan: Plan, lever: Lever) -> Plan:
    """It replaces any of its kind. A plan has one rounding, which applies last, as it works on the finished graph."""
    others = (one for one in plan if type(one) is not type(lever) and not (one.precision and lever.precision))
    return tuple(sorted((*others, lever), key=lambda one: one.precision is not None))


def lever_in(plan: Plan, kind: type[Kind]) -> Kind | None:
    """Returns the plan's lever of this kind."""
    return next((lever for lever in plan if isinstance(lever, kind)), None)


def only_rounds(plan: Plan) -> bool:
    """Whether it computes all that the original does, if in a lower precision."""
    return all(lever.precision or lever.lossless for lever in plan)

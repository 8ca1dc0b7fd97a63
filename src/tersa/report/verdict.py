"""What `speedup` concluded, in words. The terminal, the page and the model card all say it so."""

import math
from typing import Any, NamedTuple

from tersa.options import flag_of

Report = dict[str, Any]

SPEEDUP_REPORT_VERSION = 3
WIDER = 1.5  # times the least bound that the images support: the wider budget to suggest
ONE_LOOK = "Add them all at once: each further try is another chance to pass by luck."


class Bounded(NamedTuple):
    """A figure that a certificate bounds."""

    title: str
    claim: str  # of the model, with a place for the `bound` and perhaps for a `subject`
    form: str
    keyword: str | None  # of the option that sets its limit
    kept: bool = False  # whether it is a share that is kept, and not a loss


BOUNDS = {
    "drop": Bounded("Drop in top-1, points", "loses {bound} points of top-1", ".2f", "max_drop"),
    "flips": Bounded("Flips per 100 positives", "loses {bound} decisions per 100 positives", ".2f", "max_drop"),
    "many_flips": Bounded(
        "Images with very many flips, %",
        "loses over twice the labels of an ordinary image on {bound}% of the images",
        ".2f",
        "max_drop",
    ),
    "recall_drop": Bounded("Drop in recall, points", "loses {bound} points of its recall of {subject}", ".2f", None),
    "r2_drop": Bounded("Drop in R², points", "loses {bound} points of R²", ".2f", "max_drop"),
    "large_errors": Bounded(
        "Images with an added error above one standard deviation, %",
        "adds an error of over one standard deviation on {bound}% of the images",
        ".2f",
        "max_drop",
    ),
    "iou_drop": Bounded("Drop in mean IoU, points", "loses {bound} points of mean IoU", ".2f", "max_drop"),
    "class_iou_drop": Bounded("Drop in IoU, points", "loses {bound} points of its IoU on {subject}", ".2f", None),
    "map_drop": Bounded("Drop in mAP50, points", "loses {bound} points of mAP50", ".2f", "max_drop"),
    "class_ap_drop": Bounded("Drop in AP50, points", "loses {bound} points of its AP50 on {subject}", ".2f", None),
    "within_distance": Bounded(
        "Vectors within the distance",
        "keeps {bound} of the vectors within a cosine distance of {subject}",
        ".1%",
        None,
        kept=True,
    ),
    "cosine": Bounded("Mean cosine", "keeps a mean cosine of {bound}", ".3f", "min_cosine", kept=True),
    "patch_cosine": Bounded(
        "Mean cosine per patch", "keeps a mean cosine per patch of {bound}", ".3f", "min_cosine", kept=True
    ),
    "neighbours": Bounded(
        "Neighbours kept", "keeps a share of {bound} of nearest neighbours", ".3f", "min_neighbours", kept=True
    ),
    "recall": Bounded("Recall@10", "keeps a recall@10 of {bound}", ".3f", "min_recall", kept=True),
}
# The labels of the tasks in which nearly every output changes.
TRUTHS = {"segmentation": "masks", "regression": "values", "detection": "boxes"}
CHANGES = {
    "embedding": "images lost their nearest neighbour from their five nearest",
    "features": "images have a patch that moved far",
    "segmentation": "masks changed",
    "detection": "images lost or gained a box",
}


def verdict(report: Report) -> str:
    """Says what is certified, and how fast the model is."""
    return f"{accuracy_text(report)} {speed_text(report)}"


def accuracy_text(report: Report) -> str:
    """Says what is certified, and against which original."""
    if not report["resized"]:
        return certificate_text(report)
    return (
        f"{certificate_text(report)} That is against {original_text(report)}. If it was trained at another size, "
        "what the resizing costs is not counted."
    )


def original_text(report: Report, name: str = "the original") -> str:
    """Names the original, with its size if that was changed."""
    return f"{name} at {'×'.join(map(str, report['resized']))} px" if report["resized"] else name


def certificate_text(report: Report) -> str:
    """Puts the certificate into words."""
    certificate, verdict = report["certificate"], report["certificate"]["verdict"]
    opening = (verdict or "no budget").capitalize()
    exact = f"{opening}: the model computes what the original does, up to rounding."
    if not certificate["images"]:
        return exact if verdict == "exact" else f"{opening}: no images were given, so its accuracy is unmeasured."
    changed = f"{certificate['changed']:,} of {certificate['images']:,} {changes_text(report)}"
    if verdict == "exact":
        return f"{exact} {changed}."
    form = BOUNDS[certificate["figure"]].form
    opening += f": with {certificate['confidence']:.0%} confidence, the model"
    if verdict == "certified":  # the choice among candidates keeps this claim, and no tighter one
        claim = _claim(certificate, _limit(certificate))
        bound = f"In the test, its bound was {certificate['bound']:{form}}{_unit(certificate)}, and {changed}."
        return f"{opening} {claim}{_truth(report)}. {bound}{_reconciled(report)}{_backing(report)}"
    if verdict == "broken":
        claim = _claim(certificate, f"{certificate['breach']:{form}}", beyond=True)
        claim += " if changed answers count as lost" * bool(report["review"])
    else:
        claim = _claim(certificate, f"{certificate['bound']:{form}}")
    if verdict == "undecided" and certificate["holds"]:
        return f"{opening} {claim}, but a small class has too few images to show what it loses. {changed}."
    return (
        f"{opening} {claim}{_truth(report)}{f', against a budget of {_limit(certificate)}' * bool(verdict)}. {changed}."
    )


def changes_text(report: Report) -> str:
    """Says what the count of changed images counts."""
    distances = (one["subject"] for one in report["certificate"]["conditions"] if one["figure"] == "within_distance")
    if distance := next(distances, None):
        return f"vectors moved further than {distance}"
    return CHANGES.get(report["task"], "answers changed")


def _claim(condition: Report, value: str, beyond: bool = False) -> str:
    """What is shown of the model: that it is within this value or, if it is broken, `beyond` it."""
    figure = BOUNDS[condition["figure"]]
    side = "at least" if figure.kept != beyond else "at most"
    return figure.claim.format(bound=f"{side} {value}", subject=condition["subject"]).replace(" 1 points", " 1 point")


def _limit(condition: Report) -> str:
    return format(condition["limit"], ".0%" if BOUNDS[condition["figure"]].form.endswith("%") else "g")


def _unit(condition: Report) -> str:
    figure = BOUNDS[condition["figure"]]
    return "" if figure.kept else figure.claim.partition("{bound}")[2].partition(" of ")[0]


def _reconciled(report: Report) -> str:
    """Says why more may change than the budget allows."""
    if report["certificate"]["evidence"] != "labels" or not report["certificate"]["changed"]:
        return ""
    return (
        " A change is not always a loss: the labels show where the new model is as right as the original, or more so."
    )


def _truth(report: Report) -> str:
    """What a drop in IoU, R² or mAP50 is measured against."""
    certificate, truth = report["certificate"], TRUTHS.get(report["task"])
    if not truth:
        return ""
    if certificate["evidence"] != "labels":
        return f" on the original's {truth}"
    partly = certificate["changed_labelled"] < certificate["changed"]
    return f" on the true {truth}" + ", and on the original's where those are missing" * partly


def _backing(report: Report) -> str:
    """What the secondary conditions add to a certified model's claim."""
    backing = [one for one in report["certificate"]["conditions"] if one["secondary"]]
    classes = [one for one in backing if one["subject"]]
    if len(classes) > 1:
        classes = [
            classes[0] | {"subject": f"each of {len(classes)} {'small ' * (report['task'] not in TRUTHS)}classes"}
        ]
    ceiling = ", and the bound speaks only for losses up to that size"
    claims = [_claim(one, _limit(one)) + ceiling for one in backing if not one["subject"]]
    claims += [_claim(one, _limit(one)) for one in classes]
    return "".join(f" It {claim}." for claim in claims)


def speed_text(report: Report) -> str:
    """Says how much faster the model is."""
    average = " on average" if len(report["stages"]) > 1 else ""
    original = original_text(report, report["model"])
    text = f"It is {report['speedup']['value']:.1f}× as fast as {original}{average}, at batch {report['batch']}."
    if report["machine"]["gpu"]:
        text += f" The original ran {report['timed_against']}."
        text += " No faster model was found." * (report["speedup"]["value"] <= 1)
    slow = report["cost"]["slow_milliseconds"]["value"] / report["levers"][0]["milliseconds"]["value"]
    if average:
        text += f" A hard image takes {slow:.1f} times the original's time{', so it is slower' * (slow > 1)}."
    return text


def advice(report: Report, folder: str) -> list[str]:
    """What would give a faster model, or a verdict."""
    certificate = report["certificate"]
    lines = shortfall_lines(certificate) if certificate["verdict"] in ("exact", "undecided") else []
    if review := report["review"]:
        lines.append(
            f"Label {review['images']:,} images, and the model could be about {review['speedup']:.0f}× as fast as the "
            f"original, if the labels favour it. Open {folder}.work/review.html, or fill in {review['file']} beside "
            "it. Then repeat the command with --resume --labels FILE."
        )
    if outlook := report["with_labels"]:
        speed = f"With a draft, the model would be about {outlook['speedup']:.0f}× as fast as the original."
        lines.append(f"{speed} {labels_advice(outlook, report['task'])}")
    return lines


def labels_advice(outlook: Report, task: str) -> str:
    """Says how near a draft comes, and about how many true masks or values would certify it."""
    truth, loss = TRUTHS[task], BOUNDS[outlook["figure"]].claim.format(bound=f"{outlook['drop']:.1f}")
    text = f"The draft {loss} on the original's {truth}, but on true ones it may lose nothing."
    if not outlook["labels"]:
        return f"{text} To show that at this budget would take more images than Tersa can use."
    return (
        f"{text} If so, about {outlook['labels']:,} would decide, and {outlook['fewest_labels']:,} might. Put so many "
        f"images with true {truth} in a folder `val`, and the others in `train`. Then repeat the command with --resume."
    )


def shortfall_lines(shortfall: Report) -> list[str]:
    """Says that the images cannot support the budget, and what would."""
    given, more, fewest = shortfall["given_images"], shortfall["more_images"], shortfall["fewest_more_images"]
    where = " outside the training split" * shortfall["outside_training"]
    cause = f"{given:,} different images{where} are too few" if given else "There are no images"
    lines = ["No faster model can be certified at this budget, with any number of images that Tersa can use."]
    if more:
        kind = "with labels like the others" if shortfall["labelled"] else "which need no labels"
        model = "a model that is only as accurate as the original," if shortfall["labelled"] else "a faster model"
        lines = [
            f"{cause} to certify {model} at this budget. That takes {given + fewest:,} at the least. To decide "
            f"in one go, add about {more:,}, {kind}. {ONE_LOOK}"
        ]
    if wider := shortfall["wider"]:
        flags = " ".join(f"{flag_of(keyword)} {value:g}" for keyword, value in wider.items())
        lines.append(f"With {flags}, these images could certify one.")
    return [*lines, "With --min-speedup, Tersa ships a model of that speed, whatever it loses."]


def wider_budget(conditions: list[Report]) -> dict[str, float] | None:
    """Limits that leave room beyond the bounds that fail. It is None if no option could widen them enough."""
    wider = dict[str, float]()
    for condition in filter(lambda one: not one["holds"], conditions):
        figure = BOUNDS[condition["figure"]]
        loss = WIDER * (1 - condition["bound"] if figure.kept else condition["bound"])
        if not figure.keyword or not loss < (1 if figure.kept else 100):
            return None
        if figure.kept:
            wider[figure.keyword] = math.floor(1000 * (1 - loss)) / 1000
        else:
            wider[figure.keyword] = max(math.ceil(10 * loss) / 10, wider.get(figure.keyword, 0))
    return wider or None

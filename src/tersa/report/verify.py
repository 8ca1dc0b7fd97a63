"""What `verify` found, in words and as a page."""

import numpy as np

from tersa.report.frame import Report, render_page
from tersa.report.speedup import FIGURES
from tersa.report.verdict import ONE_LOOK, TRUTHS, changes_text

VERIFY_REPORT_VERSION = 1
SHARES = "classification", "multilabel"  # the tasks whose mix of answers is a share for each label


def drift_lines(report: Report) -> list[str]:
    """Says what has drifted, and what could not be checked."""
    drift, lines = report["drift"], list[str]()
    subjects = {
        "looks": ("The images look different", ".2f"),
        "answers": ("The mix of the original's answers has moved", ".0%" if report["task"] in SHARES else ".3g"),
        "passed_on": (f"More images {'are unfamiliar' if report['unfamiliar'] else 'fall back'}", ".0%"),
        "changed": ("Far more answers change", ".1%"),
    }
    for aspect, (subject, form) in subjects.items():
        if drift[aspect] and drift[aspect]["drifted"]:
            moves = (
                f"{row['name']} from {row['before']:{form}} to {row['now']:{form}}" for row in drift[aspect]["moved"]
            )
            lines.append(f"Drift. {subject}: {'; '.join(moves)}.")
    aspects = {"looks": "what the images look like", "answers": "the mix of answers"}
    if (known := [words for aspect, words in aspects.items() if drift[aspect]]) and not lines:
        lines.append(f"No drift was found in {' or in '.join(known)}.")
    if unknown := [words for aspect, words in aspects.items() if not drift[aspect]]:
        lines.append(f"The folder has no record of {' or of '.join(unknown)}, so drift in that cannot be seen.")
    return lines


def latency_text(report: Report) -> str:
    """Says how many images fall back, and how long one takes."""
    share, opening = report["fallback"] or report["unfamiliar"], ""
    if share:
        before = "" if share["before"] is None else f", against {share['before']:.0%} at first"
        opening = (
            f"{share['value']:.0%} of the images {'fall back' if report['fallback'] else 'are unfamiliar'}{before}. "
        )
    return (
        f"{opening}On this machine, an image takes {report['milliseconds']['value']:.1f} ms on average, and one in a "
        f"hundred takes {report['slow_milliseconds']:.1f} ms or more."
    )


def advice(report: Report, folder: str) -> list[str]:
    """Says what to do about the verdict. `folder` is the one that holds the review."""
    certificate, lines = report["certificate"], list[str]()
    if certificate["verdict"] in ("certified", "exact"):
        return lines
    if review := report["review"]:
        effect = "could certify it" if certificate["labels_could_certify"] else "would show what it really loses"
        lines.append(
            f"A changed answer counts as lost until a label says otherwise. Labels for {review['images']:,} images "
            f"{effect}: open {folder}/review.html, and then add --labels FILE."
        )
    truth = TRUTHS.get(report["task"])
    if truth and certificate["labels_could_certify"]:
        lines.append(f"What changes in an image with no label counts as lost. True {truth} could certify the model.")
    if more := certificate["more_images"]:
        lines.append(f"About {more:,} more images would certify it, if they lose as these do. {ONE_LOOK}")
    elif certificate["verdict"] == "broken":
        lines.append(
            "For a model that suits these images, add them to the first ones, and run `speedup` with --resume."
        )
    elif not (certificate["labels_could_certify"] or certificate["holds"]):
        lines.append(f"Its loss is too near the budget, or above it, for these images to tell. More may. {ONE_LOOK}")
    return lines


def render(report: Report, changed: list[np.ndarray], folder: str) -> str:
    """Writes the page of `verify`."""
    words = {"drift": drift_lines(report), "latency": latency_text(report), "advice": advice(report, folder)}
    words["changes"] = changes_text(report)
    return render_page("verify.html", report=report, pictures=changed, figures=FIGURES, **words)

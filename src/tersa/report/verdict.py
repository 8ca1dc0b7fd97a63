"""What `speedup` concluded, in words. The terminal, the page and the model card all say it so."""

import math
from typing import Any

Report = dict[str, Any]

SPEEDUP_REPORT_VERSION = 2
# For each figure that a certificate bounds: its title, its claim, its number format, and its option.
BOUNDS = {
    "drop": ("Drop in top-1, points", "loses at most {} points of top-1", ".2f", "--max-drop"),
    "flips": ("Flips per 100 positives", "loses at most {} decisions per 100 positives", ".2f", "--max-drop"),
    "r2_drop": ("Drop in R², points", "loses at most {} points of R²", ".2f", "--max-drop"),
    "iou_drop": ("Drop in mean IoU, points", "loses at most {} points of mean IoU", ".2f", "--max-drop"),
    "cosine": ("Mean cosine", "keeps a mean cosine of at least {}", ".3f", "--min-cosine"),
    "patch_cosine": ("Mean cosine per patch", "keeps a mean cosine per patch of at least {}", ".3f", "--min-cosine"),
    "neighbours": ("Neighbours kept", "keeps a share of at least {} of nearest neighbours", ".3f", "--min-neighbours"),
    "recall": ("Recall@10", "keeps a recall@10 of at least {}", ".3f", "--min-recall"),
}
CHANGES = {
    "embedding": "nearest neighbours changed",
    "features": "images have a patch that moved far",
    "segmentation": "masks changed",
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
    certificate = report["certificate"]
    opening = (certificate["verdict"] or "no budget").capitalize()
    if not certificate["images"]:
        return f"{opening}: no images were given, so the model's accuracy is unmeasured."
    _, claim, form, _ = BOUNDS[certificate["figure"]]
    bound, limit = f"{certificate['bound']:{form}}", f"{certificate['limit']:g}"
    if certificate["verdict"] == "broken":
        claim = claim.replace("most", "least") if "most" in claim else claim.replace("least", "most")
        bound = f"{certificate['breach']:{form}}"
        claim += " if changed answers count as lost" * bool(report["review"])
    opening += f": with {certificate['confidence']:.0%} confidence, the model"
    what = CHANGES.get(report["task"], "answers changed")
    changed = f"{certificate['changed']:,} of {certificate['images']:,} {what}"
    if certificate["verdict"] == "certified":  # the choice among candidates keeps this claim, and no tighter one
        return f"{opening} {claim.format(limit)}. The bound is {bound}, and {changed}.".replace(" 1 points", " 1 point")
    return (
        f"{opening} {claim.format(bound)}{f', against a budget of {limit}' * bool(certificate['verdict'])}. {changed}."
    )


def speed_text(report: Report) -> str:
    """Says how much faster the model is."""
    average = " on average" if len(report["stages"]) > 1 else ""
    original = original_text(report, report["model"])
    return f"It is {report['speedup']['value']:.1f}× as fast as {original}{average}, at batch {report['batch']}."


def advice(report: Report, folder: str) -> list[str]:
    """What would give a faster model, or a verdict."""
    certificate, lines = report["certificate"], list[str]()
    if certificate["verdict"] == "undecided":
        cure = "No number of images that Tersa can use would certify this budget."
        if more := certificate["more_images"]:
            cure = f"About {more:,} {'more ' * bool(certificate['images'])}images would decide; they need no labels."
        lines.append(f"So only the mildest step was taken: the model is exported, and computes what it did. {cure}")
    if wider := certificate["wider"]:
        speed = f"{math.floor(10 * wider['speedup']) / 10:g}"
        if wider["bound"] is not None:
            option = f"{BOUNDS[wider['figure']][3]} {_outward(wider['bound'], wider['figure'])}"
            lines.append(f"With {option}, these images would certify a model about {speed}× as fast as the original.")
        lines.append(f"With --min-speedup {speed}, Tersa ships a model of that speed, whatever it loses.")
    if review := report["review"]:
        lines.append(
            f"Label {review['images']:,} images, and the model could be up to {review['speedup']:.0f}× as fast as the "
            f"original. Open {folder}.work/review.html, or fill in {review['file']} beside it. Then repeat the command "
            "with --resume --labels FILE."
        )
    return lines


def _outward(bound: float, figure: str) -> str:
    """Rounded so that the budget allows it."""
    if BOUNDS[figure][3] == "--max-drop":
        return f"{math.ceil(10 * bound) / 10:g}"
    return f"{max(math.floor(100 * bound) / 100, 0):g}"

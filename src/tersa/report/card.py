"""A saved folder's README.md. It is made to be published, so it names none of the user's images."""

import json
import re

from tersa.report.frame import Report
from tersa.report.serving import as_code, serving_text
from tersa.report.speedup import FIGURES, budget_text
from tersa.report.tables import range_text
from tersa.report.verdict import accuracy_text, original_text

PIPELINES = {
    "embedding": "image-feature-extraction",
    "features": "image-feature-extraction",
    "segmentation": "image-segmentation",
    "detection": "object-detection",
}


def model_card(report: Report, recipe: str) -> str:
    """Writes the card, with the budget, the figures and how to serve the model."""
    name, cost, machine, images = report["model"], report["cost"], report["machine"], report["images"]
    header = {
        "pipeline_tag": PIPELINES.get(report["task"], "image-classification"),
        "tags": ["tersa", report["target"]],
    }
    header |= {"base_model": name} if re.fullmatch(r"[\w.-]+/[\w.-]+", name) else {}
    figures = {
        f"Times faster than {original_text(report)}": range_text(report["speedup"], ".2f"),
        f"Milliseconds for a batch of {report['batch']}": range_text(cost["milliseconds"], ".1f"),
    }
    if draft := report["draft"]:
        figures["Images that the draft answers"] = range_text(draft["share"], ".0%")
    if len(report["stages"]) > 1:
        figures["Milliseconds in the slow case"] = range_text(cost["slow_milliseconds"], ".1f")
    figures |= {FIGURES[key][0]: range_text(one, FIGURES[key][1]) for key, one in report["quality"].items() if one}
    terms = "" if report["min_speedup"] else budget_text(report) + " "
    checked = f"{images['counts']['calibration']} {'calibration images' if images['own'] else 'sample photos'}"
    drafts = " and ".join(as_code(stage["description"]) for stage in report["stages"] if stage["draft"])
    also = f" So does the licence of what its drafts come from: {drafts}." if drafts else ""
    form = f"in {report['chosen']['precision']}" if report["chosen"] else "as a draft with no fallback"
    front_matter = "\n".join(f"{key}: {json.dumps(value)}" for key, value in header.items())
    table = "\n".join(f"| {title} | {value} |" for title, value in figures.items())
    return f"""---
{front_matter}
---

# A faster {as_code(name)}

Tersa made this model from {as_code(name)}, for the target `{report["target"]}`, {form}. The
base model's licence applies to it.{also}

## The budget

{terms}{accuracy_text(report)}

## What was measured

Speed is from {machine["threads"]} threads of {as_code(machine["gpu"] or machine["cpu"])}, and quality from {checked}.
Ranges are 95% intervals. Other hardware, or other kinds of image, can give other figures.

| Figure | Value |
|---|---|
{table}

## Serving it

{serving_text(recipe)}

## Publishing it

No file in this folder shows or names an image that the model was made with. Those stay in the `.work` folder beside it.
"""

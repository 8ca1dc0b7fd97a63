"""What `speedup` says before it starts, while it runs, and of the choices that it leaves."""

import json
import re
import shlex
import threading

import numpy as np
import pytest
from helpers import PREPROCESS, copy_run, needs_chromium, opened, private_report, quick_draft

import tersa
from tersa import progress
from tersa.certify.images import ImageSet
from tersa.jobs.speedup.choices import scaled
from tersa.levers import tokens


def test_check_prints_the_plan_that_the_job_follows(checkpoint, many_photos, drafted, cli):
    code, out, _ = cli("speedup", checkpoint, many_photos, "--max-drop", 3, "--check")
    plan, report = tersa.speedup(checkpoint, many_photos, 3, check=True).report["plan"], private_report(drafted)
    assert code == 0 and re.search(r"try int8, fewer tokens and a draft\. That should take about \d+ min", out)
    assert list(plan["images"].values()) == pytest.approx(list(report["images"]["counts"].values()), abs=8)
    assert plan["narrowest"] == {"max_drop": pytest.approx(230 / plan["images"]["calibration"], abs=0.02)}
    assert plan["supported"] and report["plan"]["tries"] == plan["tries"]


def test_the_plan_follows_the_options_and_the_images(checkpoint, many_photos):
    def plan(images=many_photos, **options):
        return tersa.speedup(checkpoint, images, check=True, **options).report["plan"]

    assert plan(max_drop=3, recover=0.1)["minutes"] == pytest.approx(
        plan(max_drop=3, recover=0)["minutes"] + 0.4, abs=0.3
    )
    assert plan(plain_int8=True)["tries"] == ["int8"] and plan(draft=False)["images"]["training"] == 0
    assert (narrow := plan(max_drop=0.1))["tries"] == [] and not narrow["supported"]
    assert plan(None)["images"]["calibration"] == 0


def test_a_silent_step_gets_a_line_that_counts_images(monkeypatch):
    def printed(line, **_):
        lines.append(line)
        "4 of 10" in line and heard.set()

    lines, heard = [], threading.Event()
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    monkeypatch.setattr(progress, "print", printed, raising=False)
    with progress.showing_progress(), progress.whole_job() as bar:
        bar.expect({"first": 100, "second": 200})
        bar.finish("first")
        batches = ImageSet.of(list(np.zeros((10, 32, 32, 3), np.uint8)), PREPROCESS).subsets(4, "Running")
        next(batches), next(batches)
        assert heard.wait(30)
    assert re.fullmatch(r"\[\d+%, about 3 min left\] Running: 4 of 10 images", lines[-1])


def test_limits_scale_by_the_loss_that_they_allow():
    assert scaled({"max_drop": 1.0}, 0.5) == {"max_drop": 0.5} and scaled({"max_drop": 70}, 2) == {"max_drop": 100}
    assert scaled({"min_cosine": 0.97, "min_recall": 0.4}, 2) == {"min_cosine": 0.94, "min_recall": 0}


@pytest.mark.parametrize("name", ["Plain int8", "The draft alone", "A stricter budget", "A wider budget"])
def test_each_choice_has_a_command_that_gets_it(checkpoint, drafted, cli, tmp_path, monkeypatch, quick_costs, name):
    quick_draft(monkeypatch)
    monkeypatch.setattr(tokens, "_compared", lambda *_: pytest.fail("the whole search was repeated"))
    rows = {row["name"]: row for row in private_report(drafted)["choices"]["rows"]}
    assert len(rows) == 6 and rows["A stricter budget"]["speedup"] <= rows["Shipped"]["speedup"]
    assert rows["Shipped"]["speedup"] <= rows["A wider budget"]["speedup"]
    row, out = rows[name], copy_run(drafted, tmp_path / "out")
    code, printed, _ = cli(*shlex.split(row["command"])[1:], "-o", out)
    report = private_report(out)
    assert code == 0 and report["budget_met"] and f"tersa export {out} -o" in printed and "The original" in printed
    assert report["speedup"]["value"] == pytest.approx(row["speedup"], rel=0.35)
    if not name.endswith("budget"):
        assert len(report["stages"]) == 1 and report["cost"]["file_mb"] == pytest.approx(row["file_mb"], rel=0.01)
        assert report["certificate"]["bound"] == pytest.approx(row["bound"], abs=1)


@needs_chromium
def test_the_public_page_has_the_choices_and_points_to_nothing_private(drafted, many_photos):
    assert str(many_photos) not in json.dumps(json.loads((drafted / "report.json").read_text()))
    assert private_report(drafted)["review"] and ".work" not in (drafted / "report.html").read_text()
    with opened(drafted / "report.html") as page:
        assert page.locator(".choices tbody tr").count() == 6 and "--plain-int8" in page.inner_text(".choices")
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert page.evaluate(
            "[...document.querySelectorAll('td, pre')].every(one => one.getBoundingClientRect().right <= 390)"
        )

"""The pages, in a real browser."""

import json

import pytest
from helpers import needs_chromium, opened

import tersa

pytestmark = needs_chromium


@pytest.fixture
def page(saved):
    with opened(saved.with_name("fast.work") / "report.html") as page:
        yield page


def test_the_speedup_page(page, result):
    assert " ".join(page.locator("main > :nth-child(-n + 3)").all_inner_texts()) == result.report["verdict"]
    assert page.locator(".strip").count() == 4
    assert page.locator(".grid figure").count() == len(result.report["changed"])
    assert page.locator(".choices tbody th").count() == len(result.report["choices"]["rows"]) == 5


def test_the_first_screen_of_a_draft(drafted):
    report = json.loads((drafted / "report.json").read_text())
    with opened(drafted / "report.html") as page:
        assert page.locator("img[src^='data:image/jpeg']").count() == 0
    with opened(drafted.with_name(f"{drafted.name}.work") / "report.html") as page:
        assert page.locator(".path img").count() == 16 and "review.csv" in page.locator(".advice").inner_text()
        assert page.locator(".classes tbody tr").count() == 4
        assert page.locator("script, b:text('one')").count() == 0
        page.set_viewport_size({"width": 1280, "height": 720})
        facts, serving = page.locator(".facts").inner_text(), page.locator("pre").first
        assert f"{report['draft']['share']['value']:.0%}" in facts and f"{report['cost']['memory_mb']:,.0f} MB" in facts
        assert "tersa predict 'fast <b>one'" in serving.inner_text()
        assert serving.bounding_box()["y"] < 720


def test_the_training_page(trained):
    with opened(trained / "report.html") as page:
        rows = [row.split("\t") for row in page.locator(".matrix tbody tr").all_inner_texts()]
    assert rows[0] == ["0 <b>red", "5", "", "", "100%"] and rows[2] == ["2 blue $x^", "", "", "5", "100%"]


def test_the_study_page(checkpoint, colours, tmp_path):
    base = f"[base]\nmodel = '{checkpoint}'\ndata = '{colours}'\nepochs = 1\n"
    (tmp_path / "s.toml").write_text(f"seeds = [0]\n{base}[variants.'<i>$x^$']\n[variants.head]\nclca_head = true")
    tersa.study(tmp_path / "s.toml", tmp_path / "out")
    with opened(tmp_path / "out/report.html") as page:
        assert page.locator(".dense tbody td:first-child").all_inner_texts() == ["<i>$x^$", "head"] * 2  # two tables
        assert "fewer than three seeds" in page.locator(".note").inner_text()


def test_names_stay_text(page, result):
    assert result.report["changed"][0]["file"] in page.locator(".grid").text_content()
    assert page.locator("script, img[src=x]").count() == 0

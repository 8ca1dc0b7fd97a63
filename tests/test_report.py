"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture
def page(saved):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.urls, page.complaints = [], []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("console", lambda message: page.complaints.append(message.text))
        page.goto((saved / "report.html").as_uri())
        yield page
        browser.close()


def test_the_page_is_whole_offline_and_fits_a_phone(page, result, saved):
    assert page.locator("main > :first-child").inner_text() == result.report["verdict"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator(".strip").count() == 4
    assert page.locator(".grid figure").count() == len(result.report["changed"])
    assert [url for url in page.urls if not url.startswith("data:")] == [(saved / "report.html").as_uri()]
    assert page.complaints == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_text("The candidates").click()
    assert page.locator("details[open] tbody tr").count() == len(result.report["frontier"])


def test_names_stay_text(page, result):
    assert result.report["changed"][0]["file"] in page.locator(".grid").inner_text()
    assert page.locator("script, img[src=x]").count() == 0

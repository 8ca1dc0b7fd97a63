"""The review, as a table and as a page in a real browser."""

import os
import shlex
import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    batch,
    contrary_answers,
    copy_run,
    needs_chromium,
    opened,
    picture,
    private_report,
    quick_draft,
    rows_of,
    task_of,
    write,
    write_pictures,
)
from marionette_driver import Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from PIL import Image

from tersa.certify.evidence import Evidence
from tersa.certify.labels import GivenLabels, read_labels, with_labels
from tersa.certify.review import Review
from tersa.certify.sample import Offer
from tersa.data.listing import Listing
from tersa.report.rows import csv_line
from tersa.report.tables import survives_spreadsheet

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
ODD = ["=1+1", "</script><b>x", 'a, "b"', "007", "Mar-1", "crane", "crane", "café"]


def review_of(folder, labels, task="classify", count=24):
    """The original is sure of class n on image n. On the first four images, the new model takes the next class."""
    task = task_of(labels, task)
    sample = Offer.of([write(folder / f"=é {n}.png", picture(n)) for n in range(count)], task).drawn(0)
    images = sample.images[np.argsort([int(name[3:-4]) for name in sample.images.names])]
    images = replace(images, original=24.0 * np.eye(len(labels))[np.arange(count) % len(labels)] - 12)
    new = np.concatenate(
        [-images.original[:4] if len(labels) == 1 else np.roll(images.original[:4], 1, 1), images.original[4:]]
    )
    evidence = Evidence(task, task.budget({"max_drop": 1}, images.original, []), images, np.arange(count))
    return Review(task, sample.listed, images, evidence.disputes(new), None), new, evidence, sample


def saved_labels(page, folder):
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def offered(page):
    return page.locator("#answers b").all_inner_texts()


def answer(page, name):
    page.keyboard.press(str(offered(page).index(name) + 1))


@needs_chromium
def test_from_the_first_key_to_the_certified_folder(
    checkpoint, drafted, original, many_photos, cli, tmp_path, monkeypatch, quick_costs
):
    """The reviewer finds the original wrong on most images."""
    quick_draft(monkeypatch)
    monkeypatch.chdir(tmp_path)
    copy_run(drafted, tmp_path / "out")
    assert (
        cli("speedup", checkpoint, many_photos, "-o", "out", "--max-drop", 3, "--reducer", "topk", "--resume")[0] == 0
    )
    first, rows = private_report("out"), rows_of(tmp_path / "out.work/review.csv")
    answers = original(batch(original, [Image.open(many_photos / row["file"]) for row in rows])).argmax(1)
    truth = contrary_answers(original, [many_photos / row["file"] for row in rows])
    with opened(tmp_path / "out.work/review.html") as page:
        places = []
        for number, own in enumerate(answers):
            places.append((names := offered(page)).index(original.labels[own]))
            assert page.locator("#answers img").count() >= len(names) > 1
            answer(page, names[places[-1] - int(truth[number] != own)])
        assert 0.2 < np.mean(np.array(places) == 0) < 0.8
        file, command = saved_labels(page, tmp_path), shlex.split(page.locator("#command").inner_text())
    assert [row["file"] for row in rows_of(file)] == [row["file"] for row in rows] and cli(*command[1:])[0] == 0
    report = private_report("out")
    assert (report["certificate"]["evidence"], report["budget_met"], report["budget"]) == (
        "labels",
        True,
        first["budget"],
    )
    assert report["speedup"]["value"] > 1.1 * first["speedup"]["value"]


@needs_chromium
def test_a_thousand_classes_with_odd_names_a_way_back_and_a_reload(tmp_path):
    review, *_, sample = review_of(tmp_path / "in", [*ODD, *(f"kind {number}" for number in range(992))])
    review.write(tmp_path, "tersa <b>")
    with opened(tmp_path / "review.html") as page:
        assert sorted(offered(page)) == sorted(ODD[:2]) and page.locator("b b").count() == 0
        answer(page, ODD[1])
        page.keyboard.press("ArrowLeft")
        assert page.locator("[aria-pressed=true] b").inner_text() == ODD[1]
        answer(page, ODD[0])
        page.keyboard.press("c")
        page.reload()
        assert page.locator("#place").inner_text() == "3 of 4"
        answer(page, "007")
        page.keyboard.type("akind 991\n")
        assert page.locator("#summary").inner_text() == "Labelled: 3. Cannot tell: 1. Left: 0."
        file = saved_labels(page, tmp_path)
        assert page.locator("#command").inner_text() == "tersa <b>"
    assert file.read_bytes().startswith(b"\xef\xbb\xbf") and rows_of(file)[0] == {
        "file": "./=é 0.png",
        "label": "#0 =1+1",
    }
    assert read_labels(file, sample).by_name == {"=é 0.png": 0, "=é 2.png": 3, "=é 3.png": 999}


@needs_chromium
@pytest.mark.parametrize("labels", [ODD, ["label"]])
def test_each_flipped_label_is_a_question_and_its_answer_counts(tmp_path, labels):
    review, new, evidence, sample = review_of(tmp_path / "in", labels, "multilabel")
    review.write(tmp_path, "")
    flips = np.argwhere((new >= 0) != (review.images.original >= 0))
    with opened(tmp_path / "review.html") as page:
        assert not page.locator("#another").is_visible()
        page.keyboard.press("c")
        for image, label in flips[1:]:
            assert labels[label] in page.locator("#question").inner_text()
            answer(page, "Yes" if new[image, label] >= 0 else "No")
        file = saved_labels(page, tmp_path)
    given = read_labels(file, sample)
    images = with_labels(review.images, given, review.task, evidence.budget, [])
    condition, *_ = evidence.budget.conditions(images.original, new, images.labels)
    positives = 24 if len(labels) > 1 else 1
    assert condition.losses.mean() == pytest.approx(100 * (2 - len(flips)) / positives) and not given.table.notes
    rest = Review(review.task, review.listed, images, replace(evidence, images=images).disputes(new), given)
    assert list(rest.disputes) == [0] and rows_of(write(tmp_path / "again.csv", rest.table.decode())) == rows_of(file)


def page_of(folder, labels=tuple("abcde"), **changes):
    review, *_, sample = review_of(folder.parent / "in", labels)
    replace(review, **changes).write(folder, "tersa verify --labels reviewed.csv")
    return folder / "review.html", sample


def labels_in(file):
    return [row["label"] for row in rows_of(file)]


@needs_chromium
def test_two_tabs_lose_no_label(tmp_path):
    file, _ = page_of(tmp_path / "work")
    with opened(file) as first:
        (second := first.context.new_page()).goto(file.as_uri())
        for name in "abcd":
            answer(first, name)
        second.wait_for_function("document.getElementById('progress').value == 4")
        second.keyboard.press("ArrowRight")
        answer(second, "c")
        first.reload()
        assert labels_in(saved_labels(first, tmp_path)) == list("accd")


@needs_chromium
@pytest.mark.parametrize(
    ("touch", "button"),
    [(False, "#answers button >> nth=0"), (True, "#answers button >> nth=0"), (False, "#unsure"), (True, "#another")],
)
def test_a_double_click_or_tap_gives_one_answer_at_most(tmp_path, touch, button):
    with opened(page_of(tmp_path / "work")[0], has_touch=touch) as page:
        name, box = offered(page)[0], page.locator(button).bounding_box()
        middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        page.evaluate("Object.defineProperty(Event.prototype, 'timeStamp', {value: 1})")  # however busy the machine is
        page.touchscreen.tap(*middle) or page.touchscreen.tap(*middle) if touch else page.mouse.dblclick(*middle)
        recorded = {"#another": "", "#unsure": "Recorded for 1: cannot tell"}.get(button, f"Recorded for 1: {name}")
        assert page.inner_text("#recorded") == recorded
        assert page.evaluate("document.getElementById('progress').value") == bool(recorded)


@needs_chromium
def test_progress_is_kept_by_image_and_class_name_for_another_run(tmp_path):
    with opened(page_of(tmp_path / "first")[0]) as page:
        answer(page, "a"), answer(page, "c")
        page.goto(page_of(tmp_path / "second", tuple("badce"))[0].as_uri())
        assert page.inner_text("#place") == "3 of 4"
        page.goto(page_of(tmp_path / "other", tuple("abxyz"))[0].as_uri())
        assert page.inner_text("#place") == "1 of 4"
        answer(page, "b")
        page.goto((tmp_path / "second/review.html").as_uri())
        page.keyboard.press("ArrowRight"), page.keyboard.press("ArrowRight")
        assert labels_in(saved_labels(page, tmp_path)) == ["a", "c", "", ""]


@needs_chromium
@pytest.mark.parametrize(
    "script",
    [
        "Object.defineProperty(window, 'localStorage', {get() { throw new Error('blocked') }})",
        "Storage.prototype.setItem = () => { throw new Error('full') }",
    ],
)
def test_without_storage_it_works_and_says_so(tmp_path, script):
    with opened(page_of(tmp_path / "work")[0]) as page:
        assert not page.is_visible("#unkept")
        page.add_init_script(script)
        page.reload()
        for place, name in enumerate("bcde", 1):
            assert page.inner_text("#place") == f"{place} of 4"
            answer(page, name)
        assert page.is_visible("#unkept") and labels_in(saved_labels(page, tmp_path)) == list("bcde")


@needs_chromium
def test_each_save_has_its_own_name_and_cannot_tell_clears_a_rejected_label(tmp_path):
    given = GivenLabels({"=é 0.png": np.int64(4)}, None)
    with opened(page_of(tmp_path / "work", given=given)[0]) as page:
        page.keyboard.press("c")
        for name in "bcd":
            answer(page, name)
        assert page.inner_text("#saving") == "No file is saved yet." and not page.is_visible("#command")
        first = saved_labels(page, tmp_path)
        page.keyboard.press("ArrowLeft"), answer(page, "e")
        assert f"{first.name} lacks your latest" in page.inner_text("#saving") and not page.is_visible("#command")
        second = saved_labels(page, tmp_path)
        assert second.name in page.inner_text("#saving") and page.inner_text("#command").endswith(f" {second.name}")
    assert labels_in(first) == ["", "b", "c", "d"] and labels_in(second) == ["", "b", "c", "e"]


@needs_chromium
def test_on_a_small_phone_all_is_in_reach_and_the_list_works_as_lists_do(tmp_path):
    def in_view(selector):
        box = page.locator(selector).bounding_box()
        return min(box["x"], box["y"]) >= 0 and box["x"] + box["width"] <= 320 and box["y"] + box["height"] <= 600

    with opened(page_of(tmp_path / "work", [f"kind {number}" for number in range(40)])[0]) as page:
        page.set_viewport_size({"width": 320, "height": 600})
        page.click("#next")
        assert page.inner_text("#place") == "2 of 4" and in_view("#save") and in_view("#next")
        page.keyboard.type("akind")
        assert page.locator("#matches button").count() == 40
        for _ in range(30):
            page.keyboard.press("ArrowDown")
        assert in_view("#picture") and in_view("#search") and in_view(".marked b")
        page.keyboard.press("Enter")
        assert page.inner_text("#recorded") == "Recorded for 2: kind 30"


@pytest.mark.skipif(not FIREFOX, reason="needs Firefox on the PATH")
def test_the_main_path_in_firefox(tmp_path):
    def press(keys):
        browser.actions.sequence("key", "keyboard").send_keys(keys).perform()

    file, sample = page_of(tmp_path / "work")
    downloads = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    browser = Marionette(bin=os.path.realpath(FIREFOX), headless=True, port=0, prefs=downloads, gecko_log="-")
    with ExitStack() as stack:
        stack.callback(browser.cleanup)
        browser.start_session()
        browser.navigate(file.as_uri())
        names = [one.text for one in browser.find_elements("css selector", "#answers b")]
        browser.find_element("css selector", "#answers button").click()
        press("c")
        browser.refresh()
        press(f"ae{Keys.ENTER}aa{Keys.ENTER}{Keys.ENTER}")
        saved = tmp_path / browser.find_element("id", "command").text.split()[-1]
        Wait(browser, 30).until(lambda _: saved.exists() and saved.stat().st_size)
    assert labels_in(saved) == [names[0], "", "e", "a"] and len(read_labels(saved, sample).by_name) == 3


def test_every_class_comes_back_from_its_cell_and_labels_are_never_replaced(tmp_path):
    review, *_ = review_of(tmp_path / "in", ODD)
    assert review.cells == ["#0 =1+1", *ODD[1:3], "#3 007", "#4 Mar-1", "#5 crane", "#6 crane", "café"]
    (work := tmp_path / "work").mkdir()
    (tmp_path / "in/=é 0.png").unlink()  # a result may be saved long after its run
    review.write(work, "")
    (other := replace(review, disputes={0: review.disputes[0]})).write(work, "")
    assert (work / "review.csv").read_bytes() == other.table == "\ufefffile,label\n./=é 0.png,\n".encode()
    (work / "review.csv").write_bytes(filled := other.table.replace(b",\n", b",crane\n"))
    replace(review, disputes={}).write(work, "")
    assert [path.name for path in work.iterdir()] == ["review.csv"]
    review.write(work, "")
    assert [(work / name).read_bytes() for name in ("review.csv", "review-2.csv")] == [filled, review.table]


def test_every_row_comes_back_whatever_its_file_is_called(tmp_path):
    names = [
        "A.png",
        "a.png",
        " b.png",
        os.fsdecode(b"caf\xe9.png"),
        "caf%E9.png",
        "=caf%E9.png",
        "c\r\n.png",
        "d\\e.png",
    ]
    names += ["d/e.png", "e.png", "\u00e9.png", "e\u0301.png", 'f;"g",h.png', "\u00a0i.png", "1.png", "01.png"]
    task = task_of("ab")
    sample = Offer.of(Listing(write_pictures(tmp_path / "in", names)), task).drawn(0)
    disputes = dict.fromkeys(range(len(names)), np.ones(2, bool))
    Review(task, sample.listed, replace(sample.images, original=np.zeros((len(names), 2))), disputes, None).write(
        tmp_path, ""
    )
    rows = [[row["file"], "ab"[number % 2]] for number, row in enumerate(rows_of(tmp_path / "review.csv"))]
    given = read_labels(write(tmp_path / "filled.csv", "".join(map(csv_line, [["file", "label"], *rows]))), sample)
    assert given.by_name == {name: number % 2 for number, name in enumerate(sample.images.names)}


def test_which_names_a_spreadsheet_would_change():
    assert all(map(survives_spreadsheet, ["7", "LABEL_0", "class 3", "May", "e", "n01440764", "猫"]))
    assert not any(map(survives_spreadsheet, ["07", "1-2", "1e5", "SEPT2", "3 pm", "1.50", "10%", "-a", " a", ""]))

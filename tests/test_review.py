"""The review, as a table and as a page in a real browser."""

import os
import shlex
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
from PIL import Image

from tersa.certify.evidence import Evidence
from tersa.certify.labels import read_labels, with_labels
from tersa.certify.review import Review
from tersa.certify.sample import draw_sample
from tersa.data.listing import Listing
from tersa.report.rows import csv_line
from tersa.report.tables import survives_spreadsheet

ODD = ["=1+1", "</script><b>x", 'a, "b"', "007", "Mar-1", "crane", "crane", "café"]


def review_of(folder, labels, task="classify", count=24):
    """The original is sure of class n on image n. On the first four images, the new model takes the next class."""
    task = task_of(labels, task)
    sample = draw_sample([write(folder / f"=é {n}.png", picture(n)) for n in range(count)], task, 0)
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
        assert page.locator("#command").inner_text() == "tersa <b>"
        file = saved_labels(page, tmp_path)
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
    sample = draw_sample(Listing(write_pictures(tmp_path / "in", names)), task, 0)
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

"""Choosing again: on other images, on another machine, and with the draft alone."""

import shutil

import numpy as np
import pytest
from helpers import (
    contrary_answers,
    forbid_repeats,
    picture,
    private_report,
    rows_of,
    tiny_vit,
    write,
    write_pictures,
)
from PIL import Image

import tersa
from tersa.certify.history import History
from tersa.certify.sample import Offer
from tersa.certify.splits import split
from tersa.jobs.speedup import preparation
from tersa.levers import tokens
from tersa.models.runtime import Runtime
from tersa.search.work import Work
from tersa.tasks import find_task

TASK = find_task(tiny_vit().spec)
PICTURES = [picture(seed) for seed in range(520)]


def alike(images):
    return np.ones((len(images), 5))


def parts_of(pictures, history, seed=0):
    splits, history = split(Offer.of(pictures, TASK).drawn(seed), alike, history, seed, "merge")
    splits = splits.with_training(splits.training_size(0.1))
    return [set(part.groups) for part in (splits.held_back, splits.training, splits.calibration._images)], history


def test_each_image_keeps_its_part_and_new_ones_join_every_part(tmp_path):
    before, history = parts_of(PICTURES[:340], History())
    history.write(tmp_path)
    history = History.read(tmp_path)
    resaved = [Image.eval(one, lambda value: value ^ 1) for one in PICTURES[:340]]
    assert parts_of(resaved[::-1], history)[0] == before != parts_of(PICTURES[:340], history, seed=1)[0]
    after, _ = parts_of([*PICTURES[::-1], *resaved[:50]], history)
    assert all(old < new for old, new in zip(before, after, strict=True)) and sum(map(len, after)) <= len(PICTURES)


def test_of_more_images_than_are_drawn_an_addition_displaces_few(monkeypatch, tmp_path):
    monkeypatch.setattr(TASK, "most_images", 50)
    files = sorted(write_pictures(tmp_path, [f"{number}.png" for number in range(200)]).iterdir())
    first, second = (set(Offer.of(some, TASK).drawn(0).images.names) for some in (files[10:], files))
    assert second - first <= {file.name for file in files[:10]} and len(second) == 50


def test_with_images_added_the_original_runs_on_those_and_the_draft_goes_on(again, many_photos, tmp_path, monkeypatch):
    monkeypatch.setattr("tersa.jobs.speedup.cascade.distil.MOST_VIEWS", 6)
    options = {"max_drop": 70, "draft": tiny_vit(outputs=None, depth=1), "fallback": False, "reducer": None}
    first, folder, ran, outputs = again(**options), shutil.copytree(many_photos, tmp_path / "in"), [], Work.outputs
    for number in range(2000, 2200):
        picture(number).save(folder / f"new{number}.png")

    def counted(work, key, images, model, *rest):
        def counting():
            run = model()
            return lambda pixels: ran.append(len(pixels)) or run(pixels)

        return outputs(work, key, images, counting if key == "original" else model, *rest)

    monkeypatch.setattr(Work, "outputs", counted)
    second = again(images=folder, **options)
    before, after = first["images"], second["images"]
    # Those that only train go through int8.
    assert sum(ran) == sum(len({*after[part]} - {*before[part]}) for part in ("search", "calibration")) > 130
    assert set(before["training"]) < set(after["training"]) and set(before["calibration"]) < set(after["calibration"])
    assert second["draft"]["views"] > first["draft"]["views"] and "the draft at 32 px" in second["kept"]
    assert second["budget_met"]

    # Another seed would put images that the draft has learnt among those that certify it.
    third = again(images=folder, seed=1, **options)
    assert [line for line in third["kept"] if "draft" in line] == [] and sum(ran) <= 700 - len(
        {*before["search"], *before["calibration"]}
    )


def test_another_machine_times_and_certifies_again_and_keeps_the_rest(again, drafted, clock, monkeypatch, capfd):
    def counted(*arguments, **options):
        timed.append(1)
        return time_interleaved(*arguments, **options)

    timed, time_interleaved, describe, ran = [], clock.time_interleaved, preparation.describe_machine, Runtime.route
    monkeypatch.setattr("tersa.search.scorer.time_interleaved", counted)
    monkeypatch.setattr(tokens, "_fit_planner", pytest.fail)
    assert "the timings" in " ".join(again(max_drop=3)["kept"]) and not timed
    monkeypatch.setattr(preparation, "describe_machine", lambda *given: describe(*given) | {"cpu": "Another"})
    monkeypatch.setattr("tersa.jobs.speedup.reference.gives_the_same", pytest.fail)
    monkeypatch.setattr(Runtime, "route", lambda *given: (lambda rows, flags: (1.0002 * rows, flags))(*ran(*given)))
    report, first = again(max_drop=3), private_report(drafted)
    assert len(timed) > 3 and report["budget_met"] and report["images"] == first["images"]
    assert report["quality"]["kl"] != first["quality"]["kl"] and report["machine"]["cpu"] == "Another"
    told = capfd.readouterr().err
    assert "Keeping the original's outputs" in told and "timed and certified again" in told


def test_the_draft_ships_alone_only_once_it_is_certified(
    again, cli, drafted, original, many_photos, tmp_path, monkeypatch
):
    forbid_repeats(monkeypatch)
    folder, options = tmp_path / "out", {"max_drop": 3, "fallback": False, "reducer": None}
    with pytest.raises(tersa.TersaError, match=r"not certified, so no model was saved.*review\.html"):
        again(**options)
    assert (folder / "model.onnx").read_bytes() == (drafted / "model.onnx").read_bytes()

    rows = rows_of(tmp_path / "out.work/review.csv")
    truth = contrary_answers(original, [many_photos / row["file"] for row in rows])
    lines = [f'{row["file"]},"{original.labels[n]}"' for row, n in zip(rows, truth, strict=True)]
    report = again(labels=write(tmp_path / "labels.csv", "\n".join(["file,label", *lines])), **options)
    assert report["budget_met"] and report["chosen"] is None and [row["draft"] for row in report["stages"]] == [True]
    assert report["cost"]["milliseconds"] == report["cost"]["slow_milliseconds"]
    assert not (folder / "model.safetensors").exists() and "no fallback" in (folder / "README.md").read_text()

    usual, noise = picture(3000), Image.effect_noise((32, 32), 90)
    marks = [(row["unfamiliar"], row["path"]) for row in tersa.Predictor(folder, show_path=True)([usual, noise])]
    assert marks == [(False, "draft"), (True, "draft")]
    assert cli("predict", folder, write(tmp_path / "noise.png", noise))[1].split()[0] == "file,label,score,unfamiliar"
    assert "unfamiliar" not in next(tersa.predict(drafted, usual))
    checked = tersa.verify(folder, [picture(seed) for seed in range(3000, 3100)])
    assert checked["unfamiliar"]["value"] < 0.1 and checked["certificate"]["verdict"] != "broken"


def test_a_model_that_differs_only_on_real_images_does_not_resume(tmp_path, quick_costs, monkeypatch):
    def run(model):
        return tersa.speedup(model, PICTURES[:20], reducer="topk", output=tmp_path / "out", resume=True)

    monkeypatch.setattr("tersa.kinds.origin._probe", lambda _: [1.0])
    run(model := tiny_vit(depth=1))
    model.head.bias.data[0] += 0.1
    with pytest.raises(tersa.TersaError, match="is from another model"):
        run(model)

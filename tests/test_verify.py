"""`tersa verify`: a shipped folder against its original, on new images."""

import html
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    SAVED,
    batch,
    contrary_answers,
    copy_run,
    lively,
    picture,
    private_report,
    randomized,
    rows_of,
    tiny_vit,
    without_levers,
    write,
)
from PIL import Image, ImageEnhance

import tersa
from tersa.certify.bounds import Certificate, Condition
from tersa.measure.drift import Profile, moved_classes
from tersa.measure.paired import clopper_pearson_bound
from tersa.report.verdict import certificate_text

NEW = [picture(seed) for seed in range(5000, 5300)]


def folder_of(path, pictures):
    for number, one in enumerate(pictures):
        write(path / f"{number}.png", one)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("new"), NEW)


def test_a_sound_folder_is_certified_on_images_that_did_not_make_it(drafted, original, many_photos, new, cli, tmp_path):
    folder, images = copy_run(drafted, tmp_path / "fast"), shutil.copytree(new, tmp_path / "in")
    for number in range(20):
        shutil.copy(many_photos / f"{number}.png", images / f"renamed{number}.png")
        Image.open(many_photos / f"{100 + number}.png").save(images / f"resaved{number}.jpg", quality=95)
    before = contents(folder) | contents(tmp_path / "fast.work")
    code, out, _ = cli("verify", folder, images, "--max-drop", 8)
    assert (code, out.split(":")[0]) == (0, "Certified") and "No drift was found" in out
    assert contents(folder) | contents(tmp_path / "fast.work") == before
    report = json.loads((tmp_path / "fast.verify/report.json").read_text())
    certificate, model = report["certificate"], tersa.load(folder)
    assert (report["images"]["repeated"], certificate["images"]) == (20, 320)
    assert 285 < certificate["independent_images"] <= 300
    logits, by_draft = model.route((x := batch(model, NEW)).numpy())
    changed = {f"{number}.png" for number in np.flatnonzero(logits.argmax(1) != original(x).argmax(1).numpy())}
    assert {row["file"] for row in report["changed"] if "resaved" not in row["file"]} == changed
    readings = (len(changed), certificate["independent_images"]), (len(report["changed"]), 320)
    assert certificate["bound"] == pytest.approx(100 * max(clopper_pearson_bound(*counts, 0.9) for counts in readings))
    assert report["fallback"]["value"] == pytest.approx(1 - by_draft.mean(), abs=0.02)
    assert report["fallback"]["before"] == pytest.approx(1 - private_report(drafted)["draft"]["share"]["value"])
    code, out, _ = cli("verify", folder, folder_of(tmp_path / "few", NEW[:20]), "--json")
    assert (code, json.loads(out)["certificate"]["limit"]) == (3, 3)
    assert "was made with all of these images" in cli("verify", folder, many_photos)[2]


def test_a_loosened_folder_is_broken_unless_its_labels_spoke_for_so_many_changes(
    again, drafted, original, new, cli, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("tersa.targets.design.Design.most_doubt", lambda *_: 1e9)
        patch.setattr("tersa.levers.tokens.TokenReduction.search", lambda _, found, aim: found)  # so it takes a draft
        patch.setattr("tersa.certify.classes.RECALL_BUDGET", 15)  # so that the small class allows one
        assert again(min_speedup=0.9 * private_report(drafted)["speedup"]["value"])["draft"]
    first = json.loads(shutil.copy(drafted / "report.json", file := tmp_path / "out/report.json").read_text())
    code, out, _ = cli("verify", tmp_path / "out", new)
    assert code == 1 and out.startswith("Broken: with 90% confidence, the model loses at least")

    share = json.loads((tmp_path / "out.verify/report.json").read_text())["certificate"]["mean"] / 100
    for changed, expected in (1, 1), (round(share * first["certificate"]["images"]), 3):
        write(
            file, json.dumps(first | {"certificate": first["certificate"] | {"evidence": "labels", "changed": changed}})
        )
        code, out, _ = cli("verify", tmp_path / "out", new, "--max-drop", 1)
        assert code == expected and ("Far more answers change" in out) == (expected == 1)
    code, out, _ = cli("verify", tmp_path / "out", new)
    assert code == 3 and "could certify it" in out
    names = [row["file"] for row in rows_of(tmp_path / "out.verify/review.csv")]
    x = batch(original, [Image.open(new / name) for name in names])
    answers = original(x).argmax(1)
    agrees = answers == torch.tensor(contrary_answers(original, [new / name for name in names]))
    for model, expected in (original, 1), (tersa.load(tmp_path / "out"), 0):
        truth = torch.where(agrees, answers, model(x).argmax(1))
        lines = [f'{name},"{original.labels[label]}"' for name, label in zip(names, truth, strict=True)]
        labels = write(tmp_path / "labels.csv", "\n".join(["file,label", *lines]))
        assert cli("verify", tmp_path / "out", new, "--labels", labels)[0] == expected
    assert not (tmp_path / "out.verify/review.html").exists()


def test_drift_in_looks_and_in_answers_is_told_apart(drafted, original):
    dark = tersa.verify(drafted, [ImageEnhance.Brightness(one).enhance(0.4) for one in NEW[:100]])
    [brightness, *_] = dark["drift"]["looks"]["moved"]
    assert brightness["name"] == "brightness" and brightness["now"] == pytest.approx(
        0.4 * brightness["before"], rel=0.1
    )
    assert dark["drift"]["passed_on"]["drifted"] and dark["fallback"]["value"] > dark["fallback"]["before"]
    answers = original(batch(original, NEW)).argmax(1)
    lopsided = tersa.verify(drafted, [NEW[index] for index in np.flatnonzero(answers == 2)])["drift"]["answers"]
    assert (lopsided["moved"][0]["name"], lopsided["moved"][0]["now"]) == (original.labels[2], 1)


@pytest.mark.parametrize(
    ("classes", "first", "second"), [(2, 60, 3000), (10, 800, 40), (1000, 400, 400), (1000, 800, 30)]
)
def test_chance_is_seldom_called_drift_and_other_classes_are(classes, first, second):
    def drifted(shares):
        old, new = (
            Profile.of_shares(n, (random.multinomial(n, p) / n).tolist()) for n, p in ((first, even), (second, shares))
        )
        return bool(moved_classes(old, new))

    random, even = np.random.default_rng(0), np.full(classes, 1 / classes)
    tenth = (np.arange(classes) < max(classes // 10, 1)) / max(classes // 10, 1)
    assert sum(drifted(even) for _ in range(40)) <= 1 and (second < classes / 10 or drifted(tenth))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory, many_photos):
    """An embedding model of tier 3, whose fast folder does not hold it."""
    home = tmp_path_factory.mktemp("resnet")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    lively(transformers.ResNetModel(config)).save_pretrained(home / "models/small")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(home / "models/small")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tersa.jobs.speedup.shipping.resident_mb", lambda *_: 1.0)
        images = sorted(many_photos.iterdir())[:120]
        tersa.speedup(home / "models/small", images, min_cosine=0.9, min_neighbours=0.5, output=home / "fast")
    return home


def test_the_original_is_found_and_must_be_unchanged(resnet, tmp_path):
    def verdict(**options):
        return tersa.verify(tmp_path / "fast", NEW[:100], **options)["certificate"]["verdict"]

    copy_run(resnet / "fast", tmp_path / "fast")
    assert str(resnet).encode() not in b"".join(contents(tmp_path / "fast").values()) and verdict() == "certified"
    shutil.rmtree(tmp_path / "fast.work")
    with pytest.raises(tersa.TersaError, match=r"no folder small was found\. Name it with --original"):
        verdict()
    beside = shutil.copytree(resnet / "models/small", tmp_path / "small")
    assert verdict() == "certified" != verdict(min_cosine=1)
    model = transformers.ResNetModel.from_pretrained(beside)
    next(model.parameters()).data *= 1 + 1e-6
    model.save_pretrained(beside)
    with pytest.raises(tersa.TersaError, match=r"small has changed since .* --original"):
        verdict()
    assert verdict(original=beside) == "certified"  # as another machine might round it
    with pytest.raises(tersa.TersaError, match="is not the model, small, from which"):
        verdict(original=randomized(model, seed=1))
    with pytest.raises(tersa.TersaError, match="has no --max-drop"):
        verdict(max_drop=1)


@pytest.mark.parametrize(
    ("task", "target"), [("multilabel", "openvino"), ("regression", "portable"), ("features", "onnxruntime")]
)
def test_every_task_and_target(checkpoint, tmp_path, quick_costs, monkeypatch, task, target):
    without_levers(monkeypatch, "tokens.TokenReduction")
    options = {"task": task, "target": target, "draft": False, "min_speedup": 1}
    tersa.speedup(checkpoint, NEW[200:240], output=tmp_path / "fast", **options)
    with pytest.raises(tersa.TersaError, match="made with --min-speedup, so it states no budget"):
        tersa.verify(tmp_path / "fast", NEW[:100])
    limit = {"min_cosine": 0.9} if task == "features" else {"max_drop": 10}
    report = tersa.verify(tmp_path / "fast", NEW[:100], output=tmp_path / "checked", **limit)
    assert report["certificate"]["verdict"] == "certified" and abs(report["certificate"]["mean"] % 1 - 0.5) > 0.49
    assert report["fallback"] is None and not report["drift"]["drifted"]
    assert report["verdict"] in html.unescape((tmp_path / "checked/report.html").read_text())


def test_folders_of_earlier_formats(tmp_path):
    shutil.unpack_archive(SAVED / "format-5.tar.xz", tmp_path, filter="data")
    for folder in SAVED / "format-1", tmp_path / "new-head":
        report = tersa.verify(folder, NEW[:60], max_drop=90)
        assert report["certificate"]["verdict"] == "certified" and report["drift"]["looks"] is None
    with pytest.raises(tersa.TersaError, match="does not hold its original"):
        tersa.verify(tmp_path / "recovered", NEW[:60], max_drop=90)


def test_nothing_of_the_users_is_replaced(drafted, new, cli, tmp_path):
    write(tmp_path / "mine/report.html", "mine")
    for output, message in (tmp_path / "mine", "is not from `verify`"), (drafted / "in", "never changes"):
        code, _, error = cli("verify", drafted, new, "-o", output)
        assert code == 2 and message in error
    assert (tmp_path / "mine/report.html").read_text() == "mine" and not (drafted / "in").exists()


def test_an_old_folder_believes_the_original_that_it_is_given():
    report = tersa.verify(SAVED / "format-1", NEW[:60], max_drop=5, original=tiny_vit())
    assert "is assumed to be it" in " ".join(report["notes"]) and report["certificate"]["verdict"] == "broken"


def test_a_broken_cosine_is_bounded_from_above():
    certificate = Certificate([Condition("cosine", np.linspace(0.1, 0.3, 500), 0.03, worst=1, complement=True)])
    condition, least = certificate.breach()
    found = certificate.described() | {
        "verdict": "broken",
        "breach": condition.shown(least),
        "images": 500,
        "changed": 9,
    }
    text = certificate_text({"certificate": found, "task": "embedding", "review": None})
    assert "keeps a mean cosine of at most 0.804, against a budget of 0.97" in text

import csv
import json
import shutil
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from helpers import SAVED, write_mnist

import tersa
from tersa.jobs.study.design import read_design
from tersa.jobs.study.summary import _difference
from tersa.training.classes import Classification

STUDY = """
title = "A <b>small</b> study"
seeds = [3, 5]

[base]
model = '{model}'
data = '{data}'
epochs = 4
batch = 8
learning_rate = 1e-3
precision = "fp32"

[variants.plain]
[variants."=same | again"]
control = true
[variants.idle]
control = true
learning_rate = 1e-12
"""


@pytest.fixture
def fits(monkeypatch):
    """The seed of each run that trains."""
    seeds, fit = [], Classification.fit
    monkeypatch.setattr(
        Classification, "fit", lambda self, seed, *a, **k: seeds.append(seed) or fit(self, seed, *a, **k)
    )
    return seeds


def test_a_study_compares_in_pairs_and_redoes_nothing(cli, checkpoint, colours, tmp_path, fits, monkeypatch):
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(STUDY.format(model=checkpoint, data=colours))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        outcome = Classification.outcome

        def interrupted(*arguments):
            if len(fits) == 3:
                raise KeyboardInterrupt
            return outcome(*arguments)

        patch.setattr(Classification, "outcome", interrupted)
        tersa.study(file, out)
    code, text, _ = cli("study", file, "-o", out)
    assert code == 0 and "no measurable difference" in text
    assert fits == [3, 5, 3, 3, 5]  # the second variant is the first again, and only the broken run is repeated

    report = json.loads((out / "report.json").read_text())
    plain, same, idle = report["rows"]
    assert [row["finding"] for row in report["rows"]] == ["baseline", "no measurable difference", "worse"]
    assert same["top1_by_seed"] == plain["top1_by_seed"] and same["difference"]["value"] == 0
    assert idle["difference"]["value"] == pytest.approx(idle["top1"]["value"] - plain["top1"]["value"])
    assert min(plain[cost] for cost in ("gmacs", "parameters", "memory_mb")) > 0 < plain["milliseconds"]["value"]
    assert [note[:26] for note in report["notes"] if "control" in note] == ["The control =same | again "]
    norms = np.array(plain["gradients"]["norms_by_seed"])
    assert norms[:, :, 0].tolist() == [[*range(1, norms.shape[1] + 1)]] * 2 and norms.shape[1] >= 4
    assert plain["gradients"]["median"]["value"] == pytest.approx(np.median(norms[:, :, 1], 1).prod() ** 0.5)
    assert same["gradients"]["change_ratio"]["value"] == 1 != idle["gradients"]["change_ratio"]["value"]
    assert "The norm of the gradient by step" in (out / "report.html").read_text()
    rows = list(csv.DictReader((out / "report.csv").read_text().splitlines()))
    assert rows[1]["variant"] == "'=same | again"
    assert float(rows[2]["difference"]) == pytest.approx(idle["difference"]["value"], abs=1e-5)
    assert "| =same \\| again (control) |" in (out / "report.md").read_text()
    assert "<b>" not in (out / "report.html").read_text()
    assert str(tmp_path.parent) not in "".join(path.read_text() for path in out.rglob("*") if path.is_file())

    assert tersa.study(file, out) == report and len(fits) == 5
    file.write_text(file.read_text().replace("[3, 5]", "[3, 5, 8]"))
    assert len(tersa.study(file, out)["rows"][0]["top1_by_seed"]) == 3 and fits[5:] == [8, 8]
    file.write_text(file.read_text().replace("small", "different"))
    assert "holds the study" in cli("study", file, "-o", out)[2]
    assert "not a study's folder" in cli("study", file, "-o", tmp_path, "--force")[2]


@pytest.mark.parametrize("sign", [1, -1])
def test_two_shares_differ_by_at_most_all(sign):
    gaps = sign * np.tile(np.arange(60) >= 3, (3, 1)).astype(float)
    assert max(map(abs, astuple(_difference(gaps, "answers")))) == 1
    assert max(map(abs, astuple(_difference(gaps, "error")))) > 1


def test_a_folder_of_format_1_keeps_its_runs(tmp_path, fits):
    """Never regenerate it."""
    write_mnist(tmp_path / "digits")
    shutil.copytree(SAVED / "study-1", tmp_path / "out")
    base = f"[base]\nmodel = '{SAVED / 'format-1'}'\ndata = 'digits'\nepochs = 1\n"
    (tmp_path / "old.toml").write_text(f"seeds = [0, 1]\n{base}[variants.plain]")
    assert tersa.study(tmp_path / "old.toml", tmp_path / "out", device="cpu")["rows"][0]["images"] == 10
    assert fits == [1]


BASE = '[base]\nmodel = "some/model"\ndata = "leaves"\n'


def test_variants_repeat_over_the_grid_unless_they_pin_it(tmp_path):
    text = BASE + "[grid]\nkeep_rate = [0.1, 0.5]\n[variants.a]\n[variants.b]\nclca = true\n"
    text += '[variants.c]\nkeep_rate = 0.5\nbaseline = "b"'
    (tmp_path / "s.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    design = read_design(tmp_path / "s.toml")
    arms = [(arm.variant, arm.options.keep_rate, arm.options.clca) for arm in design.arms]
    assert arms == [("a", 0.1, False), ("b", 0.1, True), ("a", 0.5, False), ("b", 0.5, True), ("c", 0.5, False)]
    assert [design.arms.index(design.baseline_of(arm)) for arm in design.arms] == [0, 0, 2, 2, 3]
    assert (design.arms[0].data, design.arms[0].model, design.seeds) == (tmp_path / "leaves", "some/model", [0, 1, 2])


def test_data_is_sought_from_one_root(cli, tmp_path):
    file = tmp_path / "s.toml"
    file.write_text(f'data_root = "sets"\n{BASE}[variants.a]')
    assert read_design(file).arms[0].data == tmp_path / "sets/leaves"
    code, _, error = cli("study", file, "--data-root", tmp_path / "mine", "-o", tmp_path / "out")
    assert code == 2 and f"{tmp_path / 'mine/leaves'} does not exist" in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "keep-rate = 0.1\n[variants.a]", r"Under \[base\]: .* 'keep-rate'. Did you mean 'keep_rate'"),
        (BASE + "[variants.a]\nclca_haed = true", r"Under \[variants.a\]: .* Did you mean 'clca_head'"),
        (BASE + "[varients.a]", "Did you mean 'variants'"),
        (BASE + "[variants.a]\nkeep_rate = 10", "variant 'a': keep_rate should be less than or equal to 1"),
        (BASE + "seeds = [1]\n[variants.a]", "belong above every"),
        ("epochs = 3\n" + BASE + "[variants.a]", r"'epochs' belongs under \[base\]"),
        ("seeds = 3\n" + BASE + "[variants.a]", "seeds: Input should be a valid list"),
        ("seeds = [1, 1]\n" + BASE + "[variants.a]", "seeds holds a value twice"),
        ('baseline = "z"\n' + BASE + "[variants.a]", "'z', but there is no such variant"),
        (BASE + "[grid]\nepochs = [1]\n[variants.a]\n[variants.b]\nepochs = 2", "'b' sets an option of the grid"),
        (BASE + "[variants.a]\ncontrol = true", "a control needs another variant"),
        (BASE + "[variants.a]\n[variants.b]\ncontrol = 'yes'", "control is true or false"),
        (BASE, "variants: Field required"),
        ("[variants.a]", "needs a model and data"),
        (BASE + "clca = True", "not valid TOML.*line 4"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("format_version = 2\nnew = 1", "newer than this Tersa"),
        (f"seeds = {list(range(10_001))}\n[variants.a]", "more than 10,000 runs"),
        (BASE + "[variants.a]", "leaves does not exist"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_are_named_before_any_run(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(tersa.TersaError, match=message):
        tersa.study(tmp_path / "s.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", sorted((Path(__file__).parents[1] / "studies").glob("*.toml")), ids=lambda f: f.name)
def test_our_own_studies_are_valid(file):
    design = read_design(file)
    distinct = {(arm.model, arm.data, arm.options) for arm in design.arms}
    assert len(design.seeds) >= 3 and len(distinct) == len(design.arms) > 1

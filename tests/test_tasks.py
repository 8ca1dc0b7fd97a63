"""What a model's outputs mean: who says so, and that every job then treats them that way."""

import json
import math

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from helpers import NO_LABELS, PREPROCESS, picture, randomized, tiny_vit, write, write_pictures
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tersa
from tersa.kinds import resolve
from tersa.models.vit import ViT
from tersa.tasks import TASKS, find_task
from tersa.tasks.multilabel import FlipBudget
from tersa.tasks.regression import ErrorBudget

PICTURES = [picture(seed) for seed in range(100)]
SIZES = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}


def timm_vit(outputs, name="vit_tiny_patch16_224", **config):
    model = randomized(timm.create_model(name, num_classes=outputs, **SIZES))
    model.pretrained_cfg |= config
    return model


def hf_vit(outputs, **config):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=32, num_labels=outputs, **config))


def centred(labels):
    """A model that says yes to each label for about half of the pictures."""
    vit = tiny_vit(outputs=5)
    architecture = vit.spec.architecture.model_copy(update={"outputs": len(labels)})
    model = randomized(ViT(vit.spec.model_copy(update={"architecture": architecture, "labels": tuple(labels)})))
    with torch.no_grad():
        model.head.weight *= 8
        model.head.bias -= torch.from_numpy(outputs_of(model, PICTURES)).mean(0)
    return model


@torch.no_grad()
def outputs_of(model, pictures):
    return model(torch.from_numpy(np.stack([PREPROCESS(one) for one in pictures]))).numpy()


@pytest.mark.parametrize(
    ("build", "task", "assumed"),
    [
        (lambda: timm_vit(1), "multilabel", True),
        (lambda: timm_vit(3), "classify", True),
        (lambda: timm_vit(0), "embedding", False),
        (lambda: timm_vit(512, "vit_base_patch16_clip_224.openai"), "embedding", True),
        (lambda: timm_vit(3, "vit_base_patch16_clip_224.openai", num_classes=3), "classify", True),
        (lambda: timm_vit(512, "vit_base_patch16_clip_224.openai", label_names=["x"] * 512), "classify", True),
        (lambda: hf_vit(3, problem_type="multi_label_classification"), "multilabel", False),
        (lambda: hf_vit(1, problem_type="regression"), "regression", False),
        (lambda: hf_vit(3, problem_type="single_label_classification"), "classify", False),
    ],
)
def test_a_model_that_states_its_task_is_believed(build, task, assumed):
    found = find_task(resolve(build()).source().spec)
    assert (found.name, "assumed" in found.introduction) == (task, assumed)


def test_a_timm_folder_can_state_its_task(tmp_path):
    config = {"problem_type": "multi_label_classification"}
    timm.models.save_for_hf(timm_vit(3), tmp_path, config, model_args=SIZES, safe_serialization=True)
    assert "labels" in next(tersa.predict(f"local-dir:{tmp_path}", picture()))


def test_transformers_wrapper_keeps_its_own_preprocessing_and_labels(tmp_path):
    own = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (1, 1, 1), "crop_pct": 1.0}
    fields = {"architecture": "vit_tiny_patch16_224", "model_args": SIZES, "pretrained_cfg": own, "num_classes": 3}
    wrapper = hf.TimmWrapperForImageClassification(hf.TimmWrapperConfig.from_dict(fields | {"label_names": [*"xyz"]}))
    wrapper.config.problem_type = "regression"
    wrapper.save_pretrained(tmp_path)
    for model in wrapper, tmp_path:
        spec = resolve(model).source().spec
        assert (spec.labels, spec.task) == (("x", "y", "z"), "regression")
        assert (spec.preprocess.mean, spec.preprocess.resize) == ((0.1, 0.2, 0.3), 32)
    assert wrapper.timm_model.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("build", "name"), [(lambda: timm_vit(9), "head"), (lambda: timm.create_model("test_resnet"), "fc")]
)
def test_a_replaced_classifier_is_read_or_named(build, name):
    model = build().eval()
    linear = nn.Linear(model.get_classifier().in_features, 3)
    for head in linear, nn.Sequential(nn.Dropout(), linear).eval():
        model.set_submodule(name, head)
        module = resolve(model).module()
        x = torch.from_numpy(module.preprocess(picture()))[None]
        torch.testing.assert_close(module(x), model(x), atol=1e-4, rtol=1e-4)
        assert module.labels == ("0", "1", "2") and model.get_submodule(name) is head
    model.set_submodule(name, nn.Sequential(linear, nn.ReLU(), nn.Linear(3, 2)))
    with pytest.raises(tersa.TersaError, match="A classifier of Linear, ReLU, Linear"):
        resolve(model).module()


def test_each_task_gives_its_own_rows_and_explanation(tmp_path):
    model, file = centred("abc"), write(tmp_path / "a.png", picture())
    [logits] = outputs_of(model, [picture()])
    of_vectors = TASKS.keys() - {"features", "segment", "detect"}
    rows = {name: next(tersa.predict(model, file, task=name)) for name in of_vectors}
    assert rows["classify"]["score"] == pytest.approx(np.exp(logits).max() / np.exp(logits).sum())
    assert rows["multilabel"]["score"] == pytest.approx(1 / (1 + math.exp(-logits.max())))
    assert set(rows["multilabel"]["labels"]) == {name for name, logit in zip("abc", logits, strict=True) if logit > 0}
    assert rows["regression"]["values"] == rows["embedding"]["embedding"] == pytest.approx(logits, abs=1e-5)
    explained = tersa.explain(model, file, tmp_path / "why.png", task="multilabel")
    assert explained["score"] == pytest.approx(rows["multilabel"]["score"], abs=1e-4)


@pytest.mark.parametrize("names", [("sick", "well"), ("1", "0"), ("yes", "no")])
def test_eval_scores_one_sigmoid_output(tmp_path, names):
    logits = outputs_of(model := centred(["sick"]), PICTURES[:20])[:, 0]
    truth = (logits > 0) ^ (np.arange(20) < 4)
    write_pictures(tmp_path, [f"{names[not yes]}/{number}.png" for number, yes in enumerate(truth)])
    result, hits = tersa.evaluate(model, tmp_path), ((logits > 0) & truth).sum()
    assert (result["accuracy"], result["task"]) == (0.8, "multilabel")
    assert result["f1"] == pytest.approx(2 * hits / (2 * hits + 4))
    assert result["auroc"] == pytest.approx((logits[truth][:, None] > logits[~truth]).mean())


def test_eval_does_not_guess_which_folder_is_the_yes(tmp_path):
    with pytest.raises(tersa.TersaError, match="Any of 'cats', 'dogs' could be the yes"):
        tersa.evaluate(centred(["0"]), write_pictures(tmp_path, ["cats/a.png", "dogs/b.png"]))


def test_several_labels_and_quantities_read_alike_from_any_table(tmp_path):
    logits = outputs_of(model := centred("abc"), PICTURES[:12])
    write_pictures(tmp_path, [f"{number}.png" for number in range(12)])
    present = [[name for name, logit in zip("abc", row, strict=True) if logit > 0] for row in logits]
    tables = {
        "wide.csv": [
            "file,age,c,b,a",
            *(f"{n},9," + ",".join(str(int(x in own)) for x in "cba") for n, own in enumerate(present)),
        ],
        "spaced.csv": ["file,tags", *(f"{n},{' '.join(own)}" for n, own in enumerate(present))],
        "long.csv": ["file,label", *(f"{n},{name}" for n, own in enumerate(present) for name in own or [""])],
        "lists.jsonl": [json.dumps({"file_name": f"{n}.png", "labels": own}) for n, own in enumerate(present)],
    }
    for name, lines in tables.items():
        result = tersa.evaluate(model, write(tmp_path / name, "\n".join(lines)), task="multilabel")
        assert (result["f1"], result["accuracy"], result["images"]) == (1, 1, 12), name
    lines = ["file,c,b,a", *(f"{n},{c},{b},{a + 3}" for n, (a, b, c) in enumerate(logits))]
    result = tersa.evaluate(model, write(tmp_path / "values.csv", "\n".join(lines)), task="regression")
    assert (result["mae"], result["rmse"]) == pytest.approx((1, 3**0.5), abs=1e-4)


@given(seed=st.integers(0, 999), outputs=st.integers(1, 4), noise=st.floats(0, 2), shift=st.floats(-2, 2))
def test_the_budgets_follow_their_definitions(seed, outputs, noise, shift):
    random = np.random.default_rng(seed)
    original = shift + 2 * random.standard_normal((40, outputs))
    new = original + noise * random.standard_normal(original.shape)

    def flips_and_positives(threshold):
        before, after = (1 / (1 + np.exp(-logits)) >= threshold for logits in (original, new))
        return (before != after).sum(), before.sum()

    def rate(flips, positives):
        return 100 * flips / max(min(positives, 40 - positives) if outputs == 1 else positives, 1)

    quality, many = FlipBudget(1).quality(original, new, NO_LABELS), np.linspace(0.2, 0.8, 601)
    assert quality["flips"].value == pytest.approx(rate(*flips_and_positives(0.5)))
    steady = rate(*np.mean([flips_and_positives(threshold) for threshold in many], 0))
    assert quality["expected_flips"].value == pytest.approx(steady, rel=0.03, abs=0.1)
    r2 = min(1 - ((new - original)[:, k] ** 2).mean() / original[:, k].var() for k in range(outputs))
    assert ErrorBudget(1).quality(original, new, NO_LABELS)["r2_drop"].value == pytest.approx(100 * (1 - r2), abs=1e-6)


@pytest.mark.parametrize(("task", "labels", "drop"), [(None, ["sick"], 5), ("regression", "ab", 2)])
def test_speedup_keeps_a_budget_that_can_fail(task, labels, drop, tmp_path, quick_costs, capfd):
    model = centred(labels)
    report = tersa.speedup(
        model, [picture(seed) for seed in range(400, 700)], drop, task=task, reducer="topk", output=tmp_path / "out"
    ).report
    assert capfd.readouterr().err.startswith(f"Task: {task or 'multilabel is assumed'}")
    assert report["budget_met"] and not report["candidates"][0]["chosen"]
    unseen = [picture(seed) for seed in range(100, 400)]
    before, after = outputs_of(model, unseen), outputs_of(tersa.load(tmp_path / "out"), unseen)
    if task:
        assert (((after - before) ** 2).mean(0) / before.var(0)).max() < 0.02
    else:
        assert ((before > 0) != (after > 0)).mean() < 0.05
    assert ("values" if task else "labels") in next(tersa.predict(tmp_path / "out", picture()))


def test_a_budget_that_cannot_fail_is_refused():
    for task, message in ("classify", "no budget could fail"), ("embedding", "could hardly fail"):
        with pytest.raises(tersa.TersaError, match=message):
            tersa.speedup(centred(["sick"]), PICTURES[:3], task=task)
    nn.init.zeros_((model := tiny_vit()).head.weight)
    with pytest.raises(tersa.TersaError, match="same output for every image"):
        tersa.speedup(model, PICTURES[:3])


@pytest.mark.parametrize("job", ["predict", "eval", "explain", "bench", "speedup", "train"])
def test_outputs_that_are_not_numbers_stop_every_job(cli, job, colours, tmp_path):
    nn.init.constant_((model := timm_vit(3)).head.weight, math.nan)
    timm.models.save_for_hf(model, tmp_path / "nan", model_args=SIZES, safe_serialization=True)
    image = write(tmp_path / "data/0/a.png", picture())
    rest = {"explain": [image, "-o", tmp_path / "a.png"], "bench": [], "speedup": ["-o", tmp_path / "out"]}
    rest["train"] = [colours, "-o", tmp_path / "out"]
    code, out, err = cli(job, tmp_path / "nan", *rest.get(job, [tmp_path / "data"]), "--json")
    assert (code, out) == (2, "") and "is not finite (NaN or infinity)" in err


def test_they_stop_the_jobs_on_text_too(tmp_path):
    nn.init.constant_((model := tersa.create_model("transformer_tiny")).get_input_embeddings().weight, math.nan)
    with pytest.raises(tersa.TersaError, match="not finite"):
        tersa.evaluate(model, write(tmp_path / "a.txt", "Some words."), tokenizer="bytes")
    with pytest.raises(tersa.TersaError, match="not finite"):
        tersa.generate(model, "Some", temperature=0, tokenizer="bytes")

"""A model that gives probabilities keeps its own scores and decisions, in every job."""

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import PREPROCESS, pixels, randomized, write
from test_traced import PICTURES, decisive
from torch import nn

import tersa
from tersa.graph.session import Session
from tersa.graph.writer import Writer
from tersa.kinds import resolve
from tersa.models.draft import gaps
from tersa.models.outputs import as_logits
from tersa.models.traced_spec import TracedSpec
from tersa.targets.design import Design, Variant
from tersa.targets.routing import file_for_any_batch

ENDINGS = {
    "softmax": nn.Softmax(1),
    "log_softmax": nn.LogSoftmax(1),
    "sigmoid": nn.Sigmoid(),
    "log_sigmoid": nn.LogSigmoid(),
}


class Ending(nn.Module):
    def __init__(self, function, outputs=3, gain=3):
        super().__init__()
        pooled = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        self.body, self.function = randomized(nn.Sequential(*pooled, nn.Linear(64, outputs))), function
        decisive(self.body, self.body[-1], gain).requires_grad_(False)

    def forward(self, x):
        return self.function(self.body(x))


def batch(preprocess, pictures):
    return torch.from_numpy(np.stack([preprocess(one) for one in pictures]))


@pytest.mark.parametrize(
    ("function", "activation"),
    [
        *((function, name) for name, function in ENDINGS.items()),
        (lambda x: x.log_softmax(1).exp(), "softmax"),
        (lambda x: torch.stack([x.sigmoid(), torch.sigmoid(2 * x)]).mean(0), "sigmoid"),
        (lambda x: {"logits": x[:, 0].sigmoid()}, "sigmoid"),
        (lambda x: (x / 8 + 0.5).clamp(0, 1), "sigmoid"),
        (lambda x: (x.softmax(1) * 255).round() / 255, "softmax"),
        (lambda x: x * 0.001 + 0.4, None),
        (lambda x: -2 - x.abs(), None),
        (lambda x: 50 + x.sigmoid(), None),
    ],
)
def test_the_activation_is_found_by_what_the_module_does(function, activation):
    assert resolve(Ending(function), PREPROCESS).original().spec.activation == activation


def test_values_that_could_be_either_stop_the_job_unless_the_user_or_their_images_decide():
    narrow = Ending(lambda x: 0.45 + 0.04 * x.tanh(), outputs=1)
    with pytest.raises(tersa.TersaError, match="--scores probabilities or --scores logits"):
        next(tersa.predict(narrow, PICTURES[0], preprocess=PREPROCESS))
    for scores, labels in ("logits", ["0"]), ("probabilities", []):
        assert next(tersa.predict(narrow, PICTURES[0], preprocess=PREPROCESS, scores=scores))["labels"] == labels
    assert "values" in next(tersa.predict(narrow, PICTURES[0], preprocess=PREPROCESS, task="regression"))
    with pytest.raises(tersa.TersaError, match="Leave out --scores probabilities"):
        resolve(Ending(nn.Identity()), PREPROCESS, scores="probabilities").original()

    class Flat(nn.Module):
        def forward(self, x):
            return 0.45 - 5.0 * (x.flatten(1).std(1, keepdim=True) == 0)

    rows = tersa.predict(Flat(), [PICTURES[0], np.zeros((9, 9, 3), np.uint8)], preprocess=PREPROCESS)
    assert [row["labels"] for row in rows] == [["0"], []]


@pytest.mark.parametrize("name", ENDINGS)
def test_predict_eval_and_explain_give_its_own_scores(name, tmp_path):
    model, pictures = Ending(ENDINGS[name]), PICTURES[:12]
    own = model(batch(resolve(model, image_size=32).original().spec.preprocess, pictures))
    own, rows = own.exp() if "log" in name else own, list(tersa.predict(model, pictures, image_size=32))
    np.testing.assert_allclose([row["score"] for row in rows], own.amax(1), atol=1e-5)
    file = write(tmp_path / "0.png", pictures[0])
    assert tersa.explain(model, file, tmp_path / "why.svg", image_size=32)["score"] == pytest.approx(rows[0]["score"])
    if "sigmoid" in name:
        assert [sorted(row["labels"]) for row in rows] == [[str(n) for n in np.flatnonzero(x >= 0.5)] for x in own]
        lines = [
            f"{write(tmp_path / f'{n}.png', pictures[n]).name},{','.join(map(str, x))}"
            for n, x in enumerate((own >= 0.5).tolist())
        ]
        write(tmp_path / "labels.csv", "\n".join(["file,a,b,c", *lines]))
        assert tersa.evaluate(model, tmp_path, image_size=32, classes=list("abc"))["accuracy"] == 1


@pytest.mark.parametrize(("name", "outputs"), [("softmax", 3), ("sigmoid", 1)])
def test_speedup_bounds_its_decisions_and_ships_its_probabilities(name, outputs, tmp_path, quick_costs):
    """The logits reach far enough for float32 to round some probabilities to one."""
    options = {"preprocess": PREPROCESS, "max_drop": 30, "draft": False}
    report = tersa.speedup(
        model := Ending(ENDINGS[name], outputs, gain=8), PICTURES, output=tmp_path / "a", **options
    ).report
    own, shipped = model(x := batch(PREPROCESS, PICTURES)), tersa.load(tmp_path / "a")(x)
    assert report["task"] == ("classification" if outputs > 1 else "multilabel") and report["budget_met"]
    assert (shipped - own).abs().mean() < 0.05 and not (tmp_path / "a/config.json").exists()
    held = [int(name.split()[1]) for name in report["images"]["calibration"]]
    before, after = ((x.argmax(1) if outputs > 1 else x[:, 0] >= 0.5)[held] for x in (own, shipped))
    assert report["certificate"]["changed"] == (before != after).sum()
    rows = tersa.Predictor(tmp_path / "a")(PICTURES)
    np.testing.assert_allclose([row["score"] for row in rows], shipped.amax(1), atol=1e-6)
    assert outputs > 1 or [bool(row["labels"]) for row in rows] == (shipped[:, 0] >= 0.5).tolist()


@pytest.mark.parametrize("name", ENDINGS)
def test_every_stage_of_a_cascade_ends_in_it(name):
    def stage(operator):
        writer = Writer.new((1, 3, 1, 1))
        return Variant(None, lambda: writer.finish(writer.op(operator, writer.op("Flatten", writer.input)), (1, 3)))

    x = pixels(9, size=1)
    margins = gaps(-x.flatten(1), False)
    spec = TracedSpec(traced="Any", preprocess=PREPROCESS.at_size(1), output_shape=(3,), activation=name)
    cascade = Design(spec, (stage("Neg"), stage("Identity")), (least := float(margins.mean())), name)
    logits = x.flatten(1) * torch.where(margins >= least, -1, 1)[:, None]
    outputs = Session(file_for_any_batch(cascade))(x.numpy())
    np.testing.assert_allclose(outputs, ENDINGS[name](logits), atol=1e-6)
    undone = torch.from_numpy(as_logits(outputs, name))
    np.testing.assert_allclose(undone.diff(), logits.diff(), atol=1e-4)


def test_a_subclass_of_a_known_vit_is_asked_too(checkpoint):
    class Two(hf.ViTForImageClassification):
        def forward(self, pixel_values, **_):
            logits = super().forward(pixel_values).logits
            return hf.utils.ModelOutput(logits=logits.softmax(1) if self.soft else logits, severity=logits[:, :1])

    model = Two.from_pretrained(checkpoint)
    scores = []
    for model.soft in False, True:
        scores.append(next(tersa.predict(model, PICTURES[0]))["score"])
        assert "also gives severity" in " ".join(tersa.speedup(model, check=True).report["notes"])
    assert scores[0] == pytest.approx(scores[1])
    [row] = tersa.predict(model, PICTURES[0], output_name="severity", task="regression")
    assert len(row["values"]) == 1


def test_one_of_a_modules_several_outputs_is_named(tmp_path, quick_costs):
    model = Ending(lambda x: (x[:, :2], x.softmax(1)))
    with pytest.raises(tersa.TersaError, match=r"the outputs 0, 1\. Pick one with --output-name"):
        resolve(model, PREPROCESS).original()
    options = {"preprocess": PREPROCESS, "output_name": "1", "draft": False}
    tersa.speedup(model, PICTURES[:100], 30, output=tmp_path / "fast", **options)
    assert tersa.verify(tmp_path / "fast", PICTURES[100:], original=model)["certificate"]["verdict"] == "certified"

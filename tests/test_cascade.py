"""A draft with its fallback, in PyTorch against its equations, and in ONNX against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from helpers import pixels, randomized, tiny_vit
from torch.testing import assert_close

from tersa import TersaError
from tersa.deploy.checked_export import check_draft_export
from tersa.deploy.export_cascade import cascade_computation
from tersa.deploy.int8 import quantize
from tersa.deploy.modules import DeviceModule
from tersa.deploy.session import Session
from tersa.jobs.speedup.draft import shapes
from tersa.models.cascade import Cascade, image_statistics
from tersa.models.spec import Limits, Reduction

X = pixels(24) * torch.linspace(0.2, 2, 24).view(-1, 1, 1, 1) + torch.linspace(-1, 1, 72).sin().view(24, 3, 1, 1)
FORMS = {
    "new head": (shapes.with_new_head, {}),
    "own head": (shapes.with_own_head, {}),
    "no class token": (shapes.with_new_head, {"prefix": 0, "class_token": False, "pooling": "attention"}),
    "registers": (shapes.with_own_head, {"prefix": 3, "pooling": "class_and_mean"}),
}


def cascade(form):
    """Each limit stops a fifth of X."""
    make, switches = FORMS[form]
    vit = tiny_vit(**switches)
    draft = shapes.rebuilt(make(vit, 0.75, "topk", (36, 20, 20)), {}, directions=3, rare=(1, 3))
    if draft.head:
        randomized(draft.head)
    randomized(draft.detector)
    for buffer in draft.centre, draft.scale, draft.basis:
        buffer.normal_(generator=torch.Generator().manual_seed(buffer.numel()))
    limits = draft.doubts(X, *draft(X)).quantile(0.8, 0).tolist()
    draft = shapes.rebuilt(draft, {}, limits=Limits(**dict(zip(Limits.model_fields, limits, strict=True))))
    return Cascade(draft, vit.reduced(Reduction(reducer="topk", schedule=(64, 40, 40)))).requires_grad_(False)


def test_the_routing_against_its_equations():
    model = cascade("new head")
    draft, (logits, drafted) = model.draft, model.route(X)
    for image, answer, by_draft in zip(X, logits, drafted, strict=True):
        guess, features = (tensor[0] for tensor in draft(image[None]))
        rows = torch.arange(0, 32, 5)
        contrasts = [(c[(rows + gap).clamp_max(31)] - c[rows]).abs().mean() for gap in (1, 2, 4) for c in image]
        statistics = torch.cat([image[:, rows].mean((1, 2)), (torch.stack(contrasts) + 1e-5).log()])
        assert_close(image_statistics(image[None])[0], statistics)
        f, basis, limits = (features - draft.centre) * draft.scale, draft.basis, draft.spec.limits
        assert by_draft == (
            guess.topk(2).values.diff() / ((f - basis @ basis.T @ f).square().mean() + 1e-5) <= limits.margin
            and (f - basis @ basis.T @ f).norm() <= limits.unfamiliar
            and draft.detector(torch.cat([statistics, features])).max() <= limits.degraded
            and max(guess[1], guess[3]) - guess.max() <= limits.rare
        )
        assert_close(answer, guess if by_draft else model.fallback(image[None])[0], atol=1e-4, rtol=1e-4)
    assert 4 < drafted.sum() < 20


def test_only_the_unsure_rows_take_the_fallback():
    model, sizes = cascade("new head"), []
    model.fallback.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    drafted = model.route(X)[1]
    model(X[drafted])
    assert sizes == [(~drafted).sum()]


@pytest.mark.parametrize("form", FORMS)
def test_the_file_agrees_with_pytorch(form):
    model = cascade(form)
    logits, drafted = Session(file := cascade_computation(model).onnx(), has_draft=True).route(X.numpy())
    assert drafted.tolist() == model.route(X)[1].tolist()
    assert_close(torch.from_numpy(logits), model(X), atol=1e-4, rtol=1e-4)
    graph = onnx.load_from_string(file).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["pixel_values", "logits"]
    onnx.checker.check_model(file, full_check=True)


def test_a_wrong_export_of_a_draft_is_caught(monkeypatch):
    draft = cascade("new head").draft
    check_draft_export(draft, X[:5].numpy(), lambda alone: Session(alone.onnx()))
    monkeypatch.setattr("tersa.deploy.export_cascade.FLAT", 5.0)
    with pytest.raises(TersaError, match="differs from PyTorch"):
        check_draft_export(draft, X[:5].numpy(), lambda alone: Session(alone.onnx()))


def test_in_int8_an_answer_does_not_depend_on_its_batch():
    model = cascade("own head")
    int8 = quantize(model.draft.trunk, [pixels(4, size=24)]), quantize(model.fallback, [X])
    session = Session(cascade_computation(model, *int8).onnx())
    np.testing.assert_array_equal(session(X.numpy()), np.concatenate([session(one[None].numpy()) for one in X]))


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_image_that_is_not_finite_falls_back(value):
    model, image = cascade("new head"), torch.full((1, 3, 32, 32), value)
    assert (
        not model.route(image)[1]
        and not Session(cascade_computation(model).onnx(), has_draft=True).route(image.numpy())[1]
    )


def test_in_half_precision_as_on_a_gpu():
    model = cascade("new head")
    logits, drafted = DeviceModule(model, torch.device("cpu"), "fp16").route(X.numpy())
    assert (drafted == model.route(X)[1].numpy()).mean() > 0.8 and np.median(abs(logits - model(X).numpy())) < 0.02

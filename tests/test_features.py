"""Outputs that are vectors, one per image or one per patch, and maps."""

import numpy as np
import pytest
import torch
from helpers import PREPROCESS, SAVED, certified, picture, pixels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import tersa
from tersa.kinds import resolve
from tersa.measure import fidelity
from tersa.models.traced_spec import TracedSpec
from tersa.tasks import find_task
from tersa.tasks.embedding import EmbeddingBudget
from tersa.tasks.neighbours import votes


def task_for(*shape):
    return find_task(TracedSpec(traced="Any", preprocess=PREPROCESS, output_shape=shape))


@given(st.integers(0, 99), st.integers(21, 40))
def test_recall_is_the_overlap_of_two_sets_of_ten(seed, count):
    original, noise = np.random.default_rng(seed).normal(size=(2, count, 5))

    def nearest(query, gallery, own):
        return set(sorted(set(range(count)) - {own}, key=lambda other: -fidelity.cosine(query, gallery[other]))[:10])

    new = original + 0.5 * noise
    expected = [len(nearest(original[n], original, n) & nearest(new[n], original, n)) / 10 for n in range(count)]
    np.testing.assert_allclose(fidelity.recall(original, new, original), expected)


@pytest.mark.parametrize("shape", [(2,), (3, 2)])
def test_a_changed_vector_is_listed_with_its_cosine(shape):
    before, after = np.broadcast_to([1.0, 0.0], shape), np.broadcast_to([3.0, 4.0], shape)
    assert task_for(*(size * 8 for size in shape)).change(before, after) == {"cosine": pytest.approx(0.6)}


def test_recall_can_fail_alone_and_a_turned_space_needs_a_new_index():
    random, labels = np.random.default_rng(0), np.full(100, -1)
    original, budget = random.normal(size=(100, 16)), EmbeddingBudget(0.97, 0, 0.8)
    shuffled = budget.quality(original + 9, original[::-1] + 9, labels)
    assert shuffled["cosine"].value > 0.97 and not certified(budget, original + 9, original[::-1] + 9)
    turned = budget.quality(original, original[:, ::-1], labels)
    assert turned["recall"].value == 1 and turned["index_recall"].value < 0.3


def test_no_image_votes_for_itself(monkeypatch):
    monkeypatch.setattr("tersa.tasks.neighbours.CHUNK", 3)
    vectors, labels = np.array([[1, 0], [1, 0.1], [0, 1], [0.1, 1]]), np.arange(4)
    assert votes(vectors, None, labels).tolist() == [1, 0, 3, 2]
    assert votes(vectors, vectors, labels).tolist() == [0, 1, 2, 3]


def test_eval_gives_knn_accuracy(checkpoint, colours, cli):
    for task in "embedding", "features":
        result = tersa.evaluate(checkpoint, colours, task=task)
        assert (result["images"], result["gallery"]) == (15, 33) and result["knn"] > 0.9
    assert "of 14 other images" in cli("eval", checkpoint, colours / "val", "--task", "embedding")[1]


@pytest.mark.parametrize(
    ("shape", "name", "scored"),
    [
        ((17, 6), "features", (17, 6)),
        ((6, 4, 4), "features", (16, 6)),
        ((4, 4, 6), "features", (16, 6)),
        ((4000, 512), "features", (16, 512)),
        ((32, 32), "regression", (32, 32, 1)),
        ((1, 8, 8), "regression", (32, 32, 1)),
    ],
)
def test_every_map_has_a_budget_that_can_fail(shape, name, scored):
    task, x = task_for(*shape), pixels(3).numpy()
    outputs, noise = np.random.default_rng(0).normal(size=(2, 3, *shape))
    original, near, far = (task.scored(x, outputs + size * noise) for size in (0, 0.01, 1))
    assert (task.name, task.basis, original.shape) == (name, None, (3, *scored))
    np.testing.assert_array_equal(task.scored(x[2:], outputs[2:]), original[2:])
    budget, many = task.budget(task.tolerance({}), original, []), np.arange(300) % 3
    assert [certified(budget, original[many], new[many]) for new in (near, far)] == [True, False]
    assert budget.spent(original, near) < 1 < budget.spent(original, far)
    for wrong in "classify", "embedding":
        with pytest.raises(tersa.TersaError, match="not one vector"):
            find_task(task.spec, wrong)


def test_patch_tokens_keep_the_originals_shape(checkpoint, tmp_path, cli, quick_costs):
    pictures, folder = [picture(seed) for seed in range(80)], tmp_path / "fast"
    report = tersa.speedup(checkpoint, pictures, task="features", min_cosine=0.9, reducer="peaks", output=folder).report
    assert report["budget_met"] and report["chosen"]["schedule"] and "cosine per patch" in report["verdict"]
    for number in range(3):
        picture(100 + number).save(tmp_path / f"{number}.png")
    (tmp_path / "1.png").write_text("broken")
    files = sorted(tmp_path.glob("*.png"))
    assert "-o FILE.npy" in cli("predict", folder, *files)[2]
    code, rows, _ = cli("predict", folder, *files, "-o", file := tmp_path / "tokens.npy")
    assert code == 0 and [row.partition(",")[0] for row in rows.splitlines()] == ["file", str(files[0]), str(files[2])]
    x = torch.from_numpy(np.stack([PREPROCESS(name) for name in files[::2]]))
    expected = resolve(checkpoint).loaded.vit(x).last_hidden_state.detach().numpy()
    assert np.load(file).shape == expected.shape and fidelity.cosine(expected, np.load(file)).mean() > 0.85
    assert "already exists" in cli("predict", folder, *files, "-o", file)[2]
    assert "three main directions" in tersa.explain(folder, files[0], tmp_path / "seen.jpg")["panels"][-1]


def test_the_array_file_appears_whole_or_not_at_all(tmp_path):
    rows = tersa.predict(SAVED / "format-1", [picture(0), picture(1)], output=tmp_path / "logits.npy")
    next(rows)
    rows.close()
    assert not any(tmp_path.iterdir())


def test_grey_and_bands_reach_the_model_as_they_are(tmp_path):
    def preprocess(count):
        return tersa.Preprocess(
            resize=(8, 8), crop=(8, 8), interpolation="bilinear", mean=(0,) * count, std=(1 / 255,) * count
        )

    layers = np.random.default_rng(0).integers(0, 256, (8, 8, 5), np.uint8)
    pages = [Image.fromarray(layers[..., band]) for band in range(5)]
    pages[0].save(tmp_path / "pages.tif", save_all=True, append_images=pages[1:])
    Image.fromarray(layers[..., :4]).save(tmp_path / "four.png")
    for given_as, count in (layers, 5), (tmp_path / "pages.tif", 5), (tmp_path / "four.png", 4), (pages[0], 1):
        np.testing.assert_allclose(preprocess(count)(given_as), layers.transpose(2, 0, 1)[:count], atol=1e-3)
    colour = Image.fromarray(layers[..., :3])
    np.testing.assert_allclose(preprocess(1)(colour)[0], colour.convert("L"), atol=1.01)
    with pytest.raises(tersa.TersaError, match="takes 5 bands of 8 bits and one size, and it has 3"):
        preprocess(5)(colour)
    model = nn.Sequential(nn.Conv2d(5, 2, 3), nn.AdaptiveAvgPool2d(1))
    assert tersa.explain(model, tmp_path / "pages.tif", tmp_path / "seen.png")["label"] in ("0", "1")

import numpy as np
import pytest
import timm
import torch
from helpers import PREPROCESS, lively, picture, pixels, shapes_scene, tiny_vit, write
from matplotlib.figure import Figure
from PIL import Image

import tersa
from tersa.adapt.from_cnn import import_network
from tersa.measure import saliency
from tersa.models.vit import ViT
from tersa.report.drawing import drawable
from tersa.report.frame import figure_bytes
from tersa.report.pictures import token_groups


@pytest.fixture
def photo(tmp_path):
    return write(tmp_path / "photo.jpg", picture())


def test_over_mean_pooling_grad_cam_is_the_class_activation_map():
    network, x = (
        import_network(lively(timm.create_model("test_resnet", num_classes=4)), PREPROCESS),
        pixels(1, 160),
    )
    maps = [saliency.of_network(network, x, label).grad_cam for label in range(4)]
    expected = torch.einsum("kc,chw->khw", network.backbone.fc.weight, network.features(x)[0][0]).relu() / 25
    assert expected.any() and np.allclose(maps, expected.detach(), atol=1e-5)


def test_a_detectors_evidence_lies_on_its_object(detector):
    model = tersa.load(detector, runtime="torch")
    image, objects = next(scene for scene in map(shapes_scene, range(200, 207)) if scene[1][0][0] != scene[1][1][0])
    for name, (left, _, right, _), _ in objects:
        seen = saliency.of_network(model, torch.from_numpy(model.preprocess(image))[None], model.labels.index(name))
        assert left - 8 <= 8 * seen.grad_cam.max(0).argmax() <= right + 8


@pytest.mark.parametrize("reducer", ["tome", "topk"])
def test_a_vits_maps_follow_its_tokens_back_to_the_patches(reducer):
    vit, x = tiny_vit(reducer, (40, 20, 10)), pixels(1)
    groups = token_groups(vit, x.numpy())
    seen, holders = saliency.of_vit(vit, x, None, groups), groups[2][0]  # ten tokens would be too few
    (attention,) = (heat.ravel() for heat in seen.attention.values())
    assert seen.label == vit(x).argmax() and 0.3 < attention.sum() < 1  # the class token keeps the rest
    assert np.array_equal(attention > 0, holders >= 0) and len(set(attention[holders >= 0])) == 20
    assert not seen.grad_cam.ravel()[holders < 0].any()


def test_each_kind_of_model_gets_its_panels(trained, detector, photo, tmp_path):
    attention = "The class token's attention, block {}".format
    expected = [
        (trained, ["Grad-CAM", attention(3), "After block 2: 19 of 64 tokens", "After block 3: 6 of 64 tokens"]),
        (tiny_vit(outputs=None), [attention(4)]),
        (tersa.create_model("uniform_t"), ["Grad-CAM", *(f"Attention, stage {stage}" for stage in (1, 2, 3))]),
        (detector, ["Grad-CAM", "Attention, local", "Attention, global"]),
    ]
    write(photo, shapes_scene(1)[0])
    for model, panels in expected:
        assert tersa.explain(model, photo, tmp_path / "out.png", force=True)["panels"] == ["Input", *panels]
        assert np.asarray(Image.open(tmp_path / "out.png")).std() > 20


def test_a_label_is_chosen_by_name_and_nothing_is_overwritten(cli, trained, photo, tmp_path):
    code, text, _ = cli("explain", trained, photo, "--label", "BLUE $x^", "-o", tmp_path / "out.svg")
    assert code == 0 and text.startswith("blue $x^ (")
    for arguments, message in [
        (["-o", tmp_path / "out.svg"], "already exists"),
        (["-o", photo, "--force"], "the image itself"),
        (["-o", tmp_path / "out.txt"], "must end in"),
        (["-o", tmp_path / "x.png", "--label=purple"], "no one class named 'purple'"),
    ]:
        code, _, error = cli("explain", trained, photo, *arguments)
        assert code == 2 and message in error


@pytest.mark.filterwarnings("error:Glyph")
def test_labels_in_any_script_draw_no_empty_boxes(tmp_path):
    (figure := Figure()).suptitle("猫 बिल्ली")
    assert "猫 बिल्ली" in figure_bytes(figure, "svg").decode()
    assert drawable("кошка", "class 0")[0] == "кошка" and drawable("\U0010fff0", "class 0") == ("class 0", None)
    model = ViT.from_weights(
        tiny_vit().spec.model_copy(update={"labels": ("猫\U0010fff0",) * 5}), tiny_vit().state_dict()
    )
    explained = tersa.explain(model, write(tmp_path / "a.png", picture()), tmp_path / "why.png")
    assert "shows its number" in explained["notes"][0]

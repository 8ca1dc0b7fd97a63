"""A class for each pixel: the budget, the levers, the masks that are written and those that are read."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from helpers import (
    NO_LABELS,
    PREPROCESS,
    builder_of,
    certified,
    needs_chromium,
    opened,
    picture,
    pixels,
    randomized,
    write,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_import import timm_model
from torch import nn

import tersa
from tersa.adapt.processors import reproduced, saved_processor
from tersa.adapt.usage import Usage
from tersa.data.listing import Listing
from tersa.graph.nodes import is_constant
from tersa.kinds import resolve
from tersa.levers.int8 import Int8
from tersa.levers.resolution import Resolution
from tersa.levers.tokens import TokenReduction
from tersa.models.traced_spec import TracedSpec
from tersa.tasks import find_task
from tersa.tasks.maps import class_map
from tersa.tasks.mask_budget import MaskBudget

COLOURS = ["red", "<b>green", "=blue"]
PICTURES = [picture(seed) for seed in range(200)]
OPTIONS = {"task": "segment", "classes": COLOURS, "mean": 0.5, "std": 0.5, "image_size": 32}


class Strongest(nn.Module):
    """A pixel's class is its strongest colour."""

    def __init__(self, finish=lambda x: x):
        super().__init__()
        self.finish = finish
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1, bias=False))
        for layer in self.layers:
            layer.weight.data = torch.eye(3)[..., None, None]

    def forward(self, x):
        return self.finish(self.layers(x))


def reference_iou(expected, found, classes):
    both, either = (
        [join(expected == n, found == n).sum() for n in classes] for join in (np.logical_and, np.logical_or)
    )
    return np.divide(both, either)


@given(st.integers(0, 999), st.integers(2, 40), st.tuples(*[st.integers(1, 40)] * 4))
def test_a_mask_is_the_argmax_of_the_resized_logits(seed, classes, sides):
    logits = torch.randn(1, classes, *sides[:2], generator=torch.Generator().manual_seed(seed))
    resized = F.interpolate(logits, sides[2:], mode="bilinear")[0]
    mask = torch.tensor(class_map(logits[0].numpy(), sides[:1:-1])).long()
    assert (resized.amax(0) - resized.gather(0, mask[None])[0]).max() < 1e-4


@pytest.mark.parametrize(
    ("shape", "arranged", "activation"),
    [
        ((2, 8, 12), lambda x: np.stack([-x, x]), None),
        ((8, 12, 2), lambda x: np.stack([-x, x], -1), None),
        ((1, 8, 12), lambda x: x[None], None),
        ((8, 12), lambda x: 0.5 + x / 10, "sigmoid"),
    ],
)
def test_each_layout_gives_the_same_mask(shape, arranged, activation):
    preprocess = PREPROCESS.model_copy(update={"resize": (32, 48), "crop": (32, 48)})
    task = find_task(TracedSpec(traced="", preprocess=preprocess, output_shape=shape, activation=activation), "segment")
    logit = np.random.default_rng(0).uniform(-1, 1, (8, 12))
    np.testing.assert_array_equal(task.mask(arranged(logit), (12, 8)), logit > 0)


def test_the_budget_is_the_mean_iou_with_the_original():
    random = np.random.default_rng(0)
    original = random.choice(3, (300, 8, 8), p=[0.8, 0.18, 0.02])
    new = np.where(random.random(original.shape) < 0.02, random.choice(4, original.shape), original)
    budget, expected = MaskBudget(2, 5), reference_iou(original, new, range(3)).mean()
    assert budget.conditions(original, new, NO_LABELS)[0].losses.mean() == pytest.approx(100 * (1 - expected))
    assert budget.quality(original, new, NO_LABELS)["mean_iou"].value == pytest.approx(expected)


def test_a_small_class_cannot_vanish():
    original = np.zeros((400, 32, 32))
    original[:, :16], original[:, 0, :2] = 1, 2
    assert certified(MaskBudget(2, 3), original, original)
    assert not certified(MaskBudget(30, 3), original, np.minimum(original, 1))


@pytest.mark.parametrize("share", [0.5, 0.04])
def test_the_bound_holds_where_a_class_is_lost_whole_in_some_images(share):
    """A tenth of the images that show the second class lose it."""
    random, true_drop = np.random.default_rng(0), 100 * (0.1 + 1 - (8 - share) / (8 - 0.9 * share)) / 2
    covered = 0
    for _ in range(100):
        original = np.zeros((200, 8))
        original[:, 0] = random.random(200) < share
        new = original * (random.random((200, 1)) > 0.1)
        covered += MaskBudget(1, 2).conditions(original, new, NO_LABELS)[0].bound >= true_drop
    assert covered >= 90


def test_segmenters_of_libraries_state_their_task(tmp_path):
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    model = randomized(
        hf.SegformerForSemanticSegmentation(hf.SegformerConfig(id2label=dict(enumerate(COLOURS)), **sizes))
    )
    processor = hf.SegformerImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    [row], outputs = tersa.predict(tmp_path, picture()), model(**processor(picture(), return_tensors="pt"))
    [expected] = processor.post_process_semantic_segmentation(outputs, [(40, 48)])
    assert list(row["shares"]) == COLOURS and (row["mask"] == expected.numpy()).mean() > 0.99

    model = torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None)
    torch.save(model.state_dict(), weights := tmp_path / "last.pth")
    spec = resolve("torchvision/lraspp_mobilenet_v3_large", weights=weights, image_size=64).original().spec
    assert (find_task(spec).name, spec.labels[15], spec.preprocess.resize) == ("segment", "person", (64, 64))
    assert tersa.speedup(Strongest(), check=True).report["task"] == "features"


class OnPatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = timm_model(), randomized(nn.Linear(32, 3))

    def forward(self, x):
        return self.head(self.backbone.forward_features(x)[:, 1:]).mT.unflatten(2, self.backbone.patch_embed.grid_size)


def builder_for(model):
    return builder_of(model, PICTURES[:6], preprocess=PREPROCESS, task="segment")


def test_a_vit_works_on_fewer_patches_and_puts_them_back():
    builder, x = builder_for(model := OnPatches().eval()), pixels()
    arch, size = builder.vit.spec.architecture, [*Resolution.options(builder)][-1].size
    merged = (TokenReduction("topk", (arch.patches - 2,) * (arch.depth - 1)),)
    assert size == (16, 16) and builder.variant(merged).module(x).shape == model(x).shape
    found = builder.runtime((Resolution(size),))(x.numpy())
    (backbone := model.backbone).set_input_size(size)
    norm, backbone.norm = backbone.norm, nn.Identity()
    patches = backbone.forward_features(F.interpolate(x, size, mode="bilinear"))[:, 1:].mT
    spread = F.interpolate(patches.unflatten(2, backbone.patch_embed.grid_size), arch.grid, mode="bilinear")
    expected = model.head(norm(spread.movedim(1, 3))).movedim(3, 1)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3)


def test_a_vits_decoder_gets_int8_at_any_size():
    class Decoded(OnPatches):
        def __init__(self):
            super().__init__()
            self.decoder = nn.Sequential(
                nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 3, 1)
            )

        def forward(self, x):
            return self.decoder(super().forward(x))

    x = (builder := builder_for(randomized(Decoded()))).images.pixels()
    for start in (), (next(Resolution.options(builder)),):
        expected, plan = builder.runtime(start)(x), (*start, Int8())
        assert (
            sum(node.op_type == "Conv" and not is_constant(node.inputs[1]) for node in builder.variant(plan).graph) == 2
        )
        assert np.linalg.norm(builder.runtime(plan)(x) - expected) < 0.1 * np.linalg.norm(expected)


def test_a_traced_model_works_on_a_smaller_picture_if_it_takes_one():
    builder, x = builder_for(Strongest(torch.sin)), pixels()
    size = next(Resolution.options(builder)).size
    expected = F.interpolate(F.interpolate(x, size, mode="bilinear").sin(), 32, mode="bilinear")
    np.testing.assert_allclose(builder.runtime((Resolution(size),))(x.numpy()), expected, atol=1e-4)
    assert not [*Resolution.options(builder_for(Strongest(lambda x: x + torch.ones(32))))]


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    """From an ONNX file that takes any size, and a folder that also holds masks."""
    home = tmp_path_factory.mktemp("segmenter")
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "height", 3: "width"}}}
    with pytest.warns():
        torch.onnx.export(Strongest().eval(), (pixels(),), home / "own.onnx", dynamo=False, **free)
    for number, one in enumerate(PICTURES):
        write(home / f"data/images/{number}.png", one), write(home / f"data/masks/{number}.png", truth(one))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tersa.jobs.speedup.shipping.resident_mb", lambda *_: 1.0)
        tersa.speedup(home / "own.onnx", home / "data", 6, output=home / "fast", folder_labels=False, **OPTIONS)
    return home / "fast"


def truth(image):
    return Image.fromarray(np.asarray(image).argmax(-1).astype(np.uint8))


def test_a_segmenter_is_certified_at_a_lower_resolution(fast):
    report = json.loads((fast / "report.json").read_text())
    assert report["budget_met"] and report["certificate"]["figure"] == "iou_drop"
    assert report["chosen"]["size"] < [32, 32] and report["levers"][-1]["name"] == "Lower resolution"
    assert sum(report["images"]["counts"].values()) <= len(PICTURES)
    fresh = [picture(seed) for seed in range(500, 700)]
    old, new = (
        np.stack([row["mask"] for row in rows])
        for rows in (tersa.predict(Strongest(), fresh, **OPTIONS), tersa.Predictor(fast)(fresh))
    )
    assert 0 < 100 * (1 - reference_iou(old, new, range(3)).mean()) < 6
    verdicts = [tersa.verify(fast, fresh, max_drop=limit)["certificate"]["verdict"] for limit in (8, 0.01)]
    assert verdicts == ["certified", "broken"]


def test_explain_draws_the_mask(tmp_path):
    PICTURES[0].save(tmp_path / "in.png")
    assert tersa.explain(Strongest(), tmp_path / "in.png", tmp_path / "why.png", **OPTIONS)["panels"][-1] == "The mask"


@needs_chromium
def test_the_report_shows_the_masks_that_changed_most(fast):
    with opened(fast.with_name("fast.work") / "report.html") as page:
        assert page.locator(".grid.wide img").count() == 24 and "<b>green" in page.inner_text(".classes")


def test_masks_are_written_at_each_size_and_read_back(fast, tmp_path, cli):
    sizes = {"a/wide.jpg": (90, 30), "tall.png": (20, 70)}
    for name, size in sizes.items():
        write(tmp_path / "images" / name, picture(size=size))
    command = "predict", fast, tmp_path / "images", "--masks", tmp_path / "masks", "--draw", tmp_path / ".drawn"
    code, rows, _ = cli(*command)
    assert code == 0 and rows.startswith("file,label,score,share_red,share_<b>green,share_=blue\n")
    for name, size in sizes.items():
        mask, drawn = (
            Image.open((tmp_path / "masks" / name).with_suffix(".png")),
            Image.open(tmp_path / ".drawn" / name),
        )
        assert mask.size == drawn.size == size
        assert (np.asarray(mask) == truth(picture(size=size))).mean() > 0.9
    assert "miou 1.0000" in cli("eval", fast, tmp_path)[1]
    write(tmp_path / "masks/tall.png", truth(picture()))
    assert "so it is kept" in " ".join(cli(*command, "--force")[2].split())
    assert "mask" not in json.loads(cli("predict", fast, tmp_path / "images", "--json")[1])[0]


def coloured(mask):
    return Image.fromarray(np.array([[0, 0, 0], [128, 0, 0], [0, 9, 0]], np.uint8)[mask])


def with_border(value, shift=0):
    return lambda mask: Image.fromarray(np.pad(mask[1:-1, 1:-1] + shift, 1, constant_values=value))


LEGEND = {"labelmap.txt": "# label:color_rgb:parts:actions\n=blue:0,9,0::\nRed:0,0,0::\n<b>green:128,0,0::\n"}
VOC = {f"{folder}/7.png": picture() for folder in ("JPEGImages", "SegmentationClass", "SegmentationObject")}
VOC |= {"ImageSets/Segmentation/val.txt": "0\n1\n2\n3\n4\n5\n", "ImageSets/Segmentation/train.txt": "7"}
PLAIN = "images/{}.png", "masks/{}.png"
CITYSCAPES = "leftImg8bit/val/ulm/{}_leftImg8bit.png", "gtFine/val/ulm/{}_gtFine_labelIds.png"
HIDDEN = {
    "gtFine/val/ulm/0_gtFine_color.png": picture(),
    "leftImg8bit/test/bonn/0_leftImg8bit.png": picture(),
    "gtFine/test/bonn/0_gtFine_labelIds.png": Image.new("L", (48, 40), 1),
}


def in_palette(places, palette):
    (mask := Image.fromarray(places.astype(np.uint8))).putpalette(palette)
    return mask


def shuffled_palette(colours):
    """Each mask gets an order of its own, as from a program that makes PNG files smaller."""
    palette, places = np.unique(colours.reshape(-1, 3), axis=0, return_inverse=True)
    order = np.random.default_rng(int(places.sum())).permutation(len(palette))
    return in_palette(order.argsort()[places].reshape(colours.shape[:2]), palette[order].ravel().tolist())


def write_masks(folder, names=PLAIN, stored=Image.fromarray, files=()):
    """A quarter of each mask differs from the model's."""
    masks = [np.asarray(truth(picture(seed, (32, 32)))).copy() for seed in range(6)]
    for seed, mask in enumerate(masks):
        mask[:16, :16] = 1
        (
            write(folder / names[0].format(seed), picture(seed, (32, 32))),
            write(folder / names[1].format(seed), stored(mask)),
        )
    for name, content in dict(files).items():
        write(folder / name, content)
    return np.stack(masks)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {}),
        ({"names": ("val/{}.png", "val/{}_mask.tif"), "stored": lambda x: Image.fromarray(x.astype(np.uint16))}, {}),
        ({"names": ("img_dir/val/{}.png", "ann_dir/val/{}.png"), "files": {"img_dir/train/0.png": picture()}}, {}),
        ({"names": ("leftImg8bit/test/ulm/{}_leftImg8bit.png", "gtFine/test/ulm/{}_gtFine_labelTrainIds.png")}, {}),
        ({"names": ("JPEGImages/{}.png", "SegmentationClass/{}.png"), "stored": coloured, "files": LEGEND | VOC}, {}),
        ({"stored": lambda x: Image.fromarray(x).convert("RGB")}, {}),
        ({"stored": lambda x: Image.fromarray(2 - x), "files": {"_classes.csv": "v;c\r\n0; =blue\n1;1;\n2; red"}}, {}),
        ({"stored": with_border(255)}, {}),
        ({"names": ("a/{}.png", "b/{}.png")}, {}),
        ({"names": ("{}.bmp", "{}.png")}, {}),
        ({"names": ("7a_{}.png", "7a_{}_lesion.png")}, {}),
        ({"names": ("val/7a_{}.png", "valannot/7a_{}_L.png"), "files": {"train/7a_0.png": picture()}}, {}),
        ({"names": ("test/images/0{}_test.png", "test/1st_manual/0{}_manual1.gif")}, {}),
        ({"names": ("images/{}.png", "truth/{}.png"), "files": {"masks/0.png": picture()}}, {"masks": "truth"}),
        ({"stored": lambda x: shuffled_palette(np.dstack([x] * 3))}, {}),
        ({"stored": lambda x: in_palette(x, [0, 0, 0, 128, 128, 128, 255, 255, 255])}, {}),
        ({"stored": lambda x: in_palette(x, [0] * 9)}, {}),
        ({"stored": lambda x: in_palette(x, [0, 0, 0, 128, 0, 0, 0, 128, 0])}, {}),
        ({"names": CITYSCAPES, "stored": lambda x: Image.fromarray(np.uint8([7, 8, 11])[x]), "files": HIDDEN}, {}),
        ({"stored": with_border(9)}, {"ignore": 9}),
        ({"stored": with_border(0, shift=1)}, {"reduce_labels": True}),
    ],
)
def test_eval_reads_masks_as_people_keep_them(layout, options, tmp_path):
    masks, inner = write_masks(tmp_path, **layout), np.s_[:, 1:-1, 1:-1]
    found = np.stack([truth(picture(seed, (32, 32))) for seed in range(6)])
    kept = inner if "with_border" in repr(layout) else ...
    ious, result = (
        reference_iou(masks[kept], found[kept], range(3)),
        tersa.evaluate(Strongest(), tmp_path, **OPTIONS, **options),
    )
    assert result["iou_by_class"] == pytest.approx(dict(zip(COLOURS, ious, strict=True)))
    assert result["miou_interval"][0] < result["miou"] == pytest.approx(ious.mean()) and result["images"] == 6


def cut_out(white):
    (mask := Image.new("RGBA", white.size, "red")).putalpha(white)
    return mask


@pytest.mark.parametrize(
    ("suffix", "stored"),
    [
        (".png", lambda white: white),
        (".png", lambda white: white.quantize(2)),
        (".png", lambda white: white.convert("1")),
        (".png", cut_out),
        (".png", lambda white: in_palette(np.asarray(white), [0, 0, 0] + [200, 0, 0] * 255)),
        (".png", lambda white: Image.fromarray(257 * np.uint16(white))),
        (".png", lambda white: Image.fromarray(abs(np.int16(white) - np.arange(32) % 9).astype(np.uint8))),
        (".jpg", lambda white: white.convert("RGB")),
    ],
)
def test_white_is_the_second_of_two_classes(suffix, stored, tmp_path):
    names = PLAIN[0], f"masks/{{}}{suffix}"
    masks = write_masks(tmp_path, names, lambda x: stored(Image.fromarray(255 * (x == 1).astype(np.uint8))))
    green = Strongest(lambda x: torch.sigmoid(x[:, 1] - x[:, ::2].amax(1) - 1e-3))
    result = tersa.evaluate(green, tmp_path, **OPTIONS | {"classes": ["green"]})
    found = np.stack([picture(seed, (32, 32)) for seed in range(6)])
    [expected] = reference_iou(masks, found[..., 1] > found[..., ::2].max(-1), [1])
    assert result["iou_by_class"]["green"] == pytest.approx(expected)


def test_masks_of_many_classes_and_a_border_are_not_taken_for_soft_black_and_white(tmp_path):
    write_masks(tmp_path, stored=lambda x: with_border(255)(x + np.arange(32, dtype=np.uint8) % 18))
    with pytest.raises(tersa.TersaError, match="has the value 2, and the model has 2 classes"):
        tersa.evaluate(Strongest(lambda x: x[:, :2]), tmp_path, **OPTIONS | {"classes": ["a", "b"]})


def test_eval_says_which_folders_it_paired_and_speedup_takes_no_mask_for_an_image(tmp_path):
    write_masks(tmp_path, ("scans/{}.png", "expert/{}_b.png"))
    assert "in scans/, and their masks in expert/" in tersa.evaluate(Strongest(), tmp_path, **OPTIONS)["label_source"]
    task = find_task(resolve(Strongest(), **OPTIONS).original().spec)
    assert task.folder_labels(Listing(tmp_path))[0].names == [f"scans/{number}.png" for number in range(6)]


def test_a_list_of_a_split_may_have_capitals_and_names_with_spaces(tmp_path):
    lists = {"Train": "a 0\r\na 1\r\n", "Validation": "a 2\r\na 3\r\na 4\r\n"}
    files = {f"ImageSets/Segmentation/{name}.txt": text for name, text in lists.items()}
    write_masks(tmp_path, ("JPEGImages/a {}.png", "SegmentationClass/a {}.png"), files=files)
    result = tersa.evaluate(Strongest(), tmp_path, **OPTIONS)
    assert (result["split"], result["images"]) == ("validation", 3)


def test_masks_count_from_one_if_the_models_processor_says_so(tmp_path):
    hf.SegformerImageProcessor(size={"height": 32, "width": 32}, do_reduce_labels=True).save_pretrained(tmp_path)
    stated = reproduced(saved_processor(str(tmp_path)), 3, Usage())[0].with_statistics([0.5], [0.5])
    options = {"classes": COLOURS, "preprocess": stated}
    write_masks(tmp_path / "from 0")
    write_masks(tmp_path / "from 1", stored=lambda x: Image.fromarray(x + 1))
    expected = tersa.evaluate(Strongest(), tmp_path / "from 0", reduce_labels=False, **options)["miou"]
    assert tersa.evaluate(Strongest(), tmp_path / "from 1", **options)["miou"] == expected > 0.5
    with pytest.raises(tersa.TersaError, match="--no-reduce-labels"):
        tersa.evaluate(Strongest(), tmp_path / "from 0", **options)


@pytest.mark.parametrize("size", [(96, 30), (20, 64)])
def test_a_letterboxs_padding_is_no_part_of_the_mask(size):
    classes = np.uint8([[0, 1], [2, 0]])
    mask = np.asarray(Image.fromarray(classes).resize(size, Image.Resampling.NEAREST))
    [row] = tersa.predict(Strongest(), np.uint8(255 * np.eye(3)[mask]), letterbox=True, **OPTIONS)
    assert (row["mask"] == mask).mean() > 0.98


def test_a_saved_segmenter_of_probabilities_still_decides_at_a_half(tmp_path, quick_costs):
    green = Strongest(lambda x: (3 * x[:, 1:2] + 0.5).clamp(0, 1))
    tersa.speedup(green, PICTURES[:40], output=tmp_path / "fast", **OPTIONS | {"classes": ["green"]})
    ramp = np.arange(112, 144, dtype=np.uint8)[None].repeat(32, 0)
    [row] = tersa.predict(tmp_path / "fast", ramp)
    assert (row["mask"] == (ramp > 127)).all()


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"stored": with_border(9)}, "has the value 9.*--ignore 9"),
        ({"stored": with_border(0, shift=1)}, "--ignore 3.*--reduce-labels"),
        ({"stored": lambda x: Image.fromarray(np.where(x < 2, x + 1, 0).astype(np.uint8))}, "mostly one above"),
        ({"names": (PLAIN[0], "masks/{}.tif"), "stored": lambda x: Image.fromarray(np.float32(x / 3))}, "no whole"),
        ({"stored": lambda x: in_palette(x, [9, 0, 0, 0, 0, 0, 0, 9, 0])}, "colour #.*labelmap.txt"),
        ({"stored": coloured}, "colour #000000.*labelmap.txt"),
        ({"stored": coloured, "files": {"labelmap.txt": "cat:0,0,0::"}}, "names 'cat'"),
        ({"files": {"_classes.csv": "Pixel Value, Class\n0, red\ngreen"}}, "_classes.csv, line 3"),
        ({"names": ("images/{}.png", "masks/{}.jpg")}, "is a JPEG.*as PNG"),
        (
            {"files": {"labels/0.png": picture()}},
            "labels/0.png or masks/0.png could be the mask of images/0.png.*--masks",
        ),
        ({"names": ("a/{}.png", "b/x{}{{}}.jpg")}, "in a folder `masks`"),
        ({"stored": lambda x: Image.fromarray(255 * (x == 1).astype(np.uint8)).quantize(2)}, "white could be a class"),
        ({"stored": lambda x: shuffled_palette(np.asarray(coloured(x).convert("RGB")))}, "colour #.*labelmap.txt"),
    ],
)
def test_doubtful_masks_are_refused(layout, message, tmp_path):
    write_masks(tmp_path, **layout)
    with pytest.raises(tersa.TersaError, match=message):
        tersa.evaluate(Strongest(), tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Strongest(lambda x: x.mean((2, 3))), {}, "no map of its picture"),
        (Strongest(torch.sigmoid), {}, "a separate chance for each class"),
        (Strongest(), {"classes": ["a", "b"]}, "3 outputs for each pixel, but 2 classes"),
        (Strongest(), {"preprocess": PREPROCESS.model_copy(update={"resize": 40})}, "would miss its edges"),
    ],
)
def test_what_is_no_segmenter_is_refused(model, options, message):
    with pytest.raises(tersa.TersaError, match=message):
        tersa.speedup(model, check=True, **OPTIONS | options)


@pytest.mark.parametrize(("task", "same"), [("segment", True), ("regression", False), ("features", False)])
def test_only_a_mask_may_differ_in_a_few_values_from_run_to_run(task, same):
    spec = TracedSpec(traced="Net", preprocess=PREPROCESS.uncropped(), output_shape=(3, *PREPROCESS.crop))
    before = np.ones((4, 32, 32), np.float32)
    now = before.copy()
    now[0, 0, :4] = 2
    assert find_task(spec, task).same_up_to_rounding(before, now) == same
    now[0] = 2
    assert not find_task(spec, task).same_up_to_rounding(before, now)

"""Reading boxes and masks, views of them, and their score."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import PREPROCESS, SHAPES, shapes_scene, voc_text, write, write_colours, write_shapes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import tersa
from tersa.data.boxes.coco import run_lengths
from tersa.data.boxes.examples import read_held_out, read_scenes
from tersa.data.boxes.found import Found, encoded
from tersa.data.boxes.listing import BoxListing
from tersa.data.boxes.views import SceneViews
from tersa.measure.detection import AveragePrecision, detection_figures
from tersa.models.picture import read_image, upright_size

SMALL = {"train": range(8), "val": range(100, 103), "test": range(200, 203)}


def read(path, **options):
    return read_scenes(BoxListing(path), **options)


def held_out(path, classes=("cat", "0")):
    _, scenes, notes, *_ = read_held_out(BoxListing(path), classes)
    return sorted(scenes, key=lambda scene: scene.name), " ".join(notes)


def coco_text(*annotations, name="a.png", size=(96, 64)):
    images = [{"id": 1, "file_name": name, "width": size[0], "height": size[1]}]
    entries = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]} | entry for entry in annotations]
    lines = ",\n".join(map(json.dumps, entries))
    categories = json.dumps([{"id": 1, "name": "cat", "note": "{"}])
    return f'{{"images": {json.dumps(images)},\n"categories": {categories},\n"annotations": [\n{lines}]}}'


@pytest.fixture(scope="module")
def outlined(tmp_path_factory):
    return read(write_shapes(tmp_path_factory.mktemp("coco"), "coco"), masks=True)


def test_three_formats_give_one_data_set(tmp_path):
    voc, coco, yolo = (read(write_shapes(tmp_path / kind, kind, SMALL)) for kind in ("voc", "coco", "yolo"))
    assert voc.digest == coco.digest == yolo.digest and voc.classes == tuple(sorted(SHAPES))
    assert [len(part) for part in (yolo.train, yolo.validation, yolo.test)] == [8, 3, 3]
    for scene in yolo.train:
        found = {(yolo.classes[label], tuple(box)) for label, box in zip(scene.labels, scene.boxes, strict=True)}
        assert found == {(name, box) for name, box, _ in shapes_scene(int(scene.path.stem))[1]}
    assert "Images with no boxes: 1." in voc.notes and any("Gaps in the COCO category ids" in n for n in coco.notes)
    assert read(tmp_path / "yolo/data.yaml").digest == voc.digest
    assert held_out(tmp_path / "coco/annotations/instances_val2017.json", voc.classes)[0][0].name == "val2017/100.png"


@pytest.mark.parametrize("kind", ["voc", "coco", "yolo"])
def test_a_folder_per_split_with_the_same_names_in_each(tmp_path, kind):
    for number, split in enumerate(["train", "valid", "test"], 1):
        for name in "a", "b":
            write(tmp_path / split / ("images" if kind == "yolo" else "") / f"{name}.png", shapes_scene(number)[0])
            if kind == "voc":
                write(tmp_path / split / f"{name}.xml", voc_text([("cat", (0, 0, 12 * number, 16))]))
            elif kind == "yolo":
                write(tmp_path / split / f"labels/{name}.txt", f"\ufeff0\t{number / 16} .125 {number / 8} .25\r\n\r\n")
        if kind == "coco":
            fields = json.loads(coco_text({"bbox": [0, 0, 12 * number, 16]}))
            fields["images"].append({"id": "2", "file_name": "C:\\old\\b.png"})
            write(tmp_path / split / "_annotations.coco.json", json.dumps(fields))
    examples = read(tmp_path)
    widths = [
        max(scene.boxes[:, 2].max(initial=0) for scene in part)
        for part in (examples.train, examples.validation, examples.test)
    ]
    assert widths == [12, 24, 36] and len(examples.test) == 2


def test_the_label_of_a_missing_image_does_not_pass_to_its_namesake(tmp_path):
    write(tmp_path / "val/images/a.png", shapes_scene(0)[0])
    write(tmp_path / "val/labels/a.txt", "0 .5 .5 .5 .5")
    write(tmp_path / "train/labels/a.txt", "0 .5 .5 1 1")
    (scene,), notes = held_out(tmp_path)
    assert scene.boxes.tolist() == [[24, 16, 72, 48]] and "have no image: 1" in notes


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_turned_photos_size_is_the_one_that_is_read(tmp_path, suffix):
    (exif := Image.Exif())[0x0112] = 6
    shapes_scene(0)[0].save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert upright_size(path)[0] == read_image(path).size == (64, 96)


@pytest.mark.parametrize("side", [0, 1e-320])
def test_a_stated_size_under_a_pixel_is_no_size(tmp_path, side):
    files = {"voc/a.xml": voc_text([("cat", (1, 1, 6, 6))], (side, 64)), "coco/x.json": coco_text({}, size=(side, 64))}
    for name, text in files.items():
        write(write(tmp_path / name, text).with_name("a.png"), shapes_scene(0)[0])
        assert held_out((tmp_path / name).parent)[0][0].boxes.tolist() == [[1, 1, 6, 6]]


def test_odd_boxes_are_mended_or_left_out_and_counted(tmp_path):
    boxes = [(5, 5, 5, 20), (30, 5, 10, 20), (100, 5, 120, 20), (-9, 50, 20, 80), (1, 2, 3, 4)]
    write(tmp_path / "a.xml", voc_text([("cat", box) for box in boxes] + [("dog", (1, 1, 9, 9))]))
    write(tmp_path / "b.xml", voc_text([("Cat", (20, 10, 40, 30))], size=(192, 128)))
    write(tmp_path / "Annotations/gone.xml", voc_text([("cat", (1, 1, 9, 9))]))
    for name in "abc":
        write(tmp_path / f"{name}.png", shapes_scene(0)[0])
    write(tmp_path / "d.png", "broken")
    (a, b, c), notes = held_out(tmp_path)
    assert (a.boxes.tolist(), b.boxes.tolist(), len(c.boxes)) == ([[1, 2, 3, 4], [0, 50, 20, 64]], [[10, 5, 20, 15]], 0)
    for count in [
        "no area: 2",
        "outside the image: 1",
        "edge: 1",
        "no image: 1",
        "scaled: 1",
        "'dog': 1",
        "unreadable: 1",
    ]:
        assert count in notes


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("upright", [True, False])
def test_labels_follow_a_photos_rotation(tmp_path, orientation, upright):
    stored, exif = Image.new("RGB", (96, 64)), Image.Exif()
    stored.paste("white", (10, 20, 40, 30))
    exif[0x0112] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    shown = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    drawn_on = shown if upright else stored
    left, top, right, bottom = drawn_on.getbbox()
    polygon = [left, top, right, top, right, bottom, left, bottom]
    write(tmp_path / "x.json", coco_text({"bbox": None, "segmentation": [polygon]}, size=drawn_on.size))
    (scene,), _ = held_out(tmp_path)
    assert scene.size == (64, 96) and tuple(scene.boxes[0]) == shown.getbbox()
    assert np.array_equal(next(scene.masks(scene.size)), np.asarray(shown)[..., 0] > 0)


def test_masks_come_from_polygons_run_lengths_and_palettes(tmp_path):
    mask = np.zeros((64, 96), bool)
    mask[16:32, 24:48] = True
    runs = encoded(mask)
    files = {
        "text/x.json": coco_text({"segmentation": runs}),
        "list/x.json": coco_text({"segmentation": runs | {"counts": run_lengths(runs["counts"])}}),
        "yolo/a.txt": "0 .25 .25 .5 .25 .5 .5 .25 .5",
        "voc/Annotations/a.xml": voc_text([("cat", (24, 16, 48, 32))]),
    }
    write(tmp_path / "voc/SegmentationObject/a.png", Image.fromarray(mask.astype(np.uint8)).convert("P"))
    for name, text in files.items():
        write(tmp_path / name, text)
        write((folder := tmp_path / name.split("/")[0]) / "a.png", shapes_scene(0)[0])
        (scene,), _ = held_out(folder)
        assert np.array_equal(next(scene.masks(scene.size)), mask), name


@given(st.integers(0, 999), st.floats(0, 1))
def test_run_lengths_are_read_as_pycocotools_writes_them(seed, share):
    mask = (np.random.default_rng(seed).random((3, 9)) < share).repeat(40, 0)
    runs = run_lengths(encoded(mask)["counts"])
    assert np.array_equal(np.repeat(np.arange(len(runs)) % 2, runs), mask.ravel("F"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", voc_text([("cat", (1, 2, "3,5", 4))]), "line 3: in <xmax>, '3,5' is not a usable number"),
        ("a.xml", voc_text([("cat", (1, 2, 3, "nan"))]), "line 3: in <ymax>"),
        ("a.xml", voc_text([("", (1, 2, 3, 4))]), "line 3: this object has no <name>"),
        ("a.xml", "<annotation>\n<object><name>cat</name>\n</object></annotation>", "line 2: <xmin> is missing"),
        ("a.xml", "<annotation>\n<object>\n</annotation>", "line 3: it is not valid XML"),
        ("a.txt", "0 .5 .5 .1 .1\n\n0 .5 .5 .1", "line 3: it has 4 numbers"),
        ("a.txt", "0 .5 .5 .1 .1 .98", "line 1: it has 6 numbers"),
        ("a.txt", "0 0,5 0,5 0,1 0,1", "line 1: '0,5' is not a usable number"),
        ("a.txt", "0 48 32 10 10", "line 1: its numbers must be fractions"),
        ("a.txt", "0 .5 .5 .1 .1\n-1 .5 .5 .1 .1", "line 2: there is no class -1"),
        ("x.json", coco_text({}, {})[:-9], "line 5: it is not valid JSON"),
        ("x.json", coco_text({}, {"bbox": [1, 2, 3]}), r"line 5: in annotations\[1\], bbox must be four numbers"),
        ("x.json", coco_text({"category_id": 4}), r"line 4: in annotations\[0\], category_id 4 is not among"),
        ("x.json", coco_text({"segmentation": {"size": [64, 96], "counts": [9]}}), "line 4: .* do not fill its size"),
        ("x.json", coco_text({}).replace('"image_id": 1,', ""), "line 4: .* 'image_id' is missing"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, name, text, message):
    write(tmp_path / "a.png", shapes_scene(0)[0])
    write(tmp_path / name, text)
    with pytest.raises(tersa.TersaError, match=f"{name}, {message}"):
        read(tmp_path)


def test_yolo_names_may_be_any_text_and_must_cover_the_classes(tmp_path):
    write_shapes(tmp_path, "yolo", SMALL)
    write(tmp_path / "data.yaml", "names:\n  0: no\n  1: yes")
    assert read(tmp_path).classes == ("no", "yes")
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(tersa.TersaError, match="known only by number"):
        held_out(tmp_path, ["no", "yes"])
    write(tmp_path / "labels/train/classes.txt", "only\n")
    with pytest.raises(tersa.TersaError, match="no class 1 among the 1 names"):
        read(tmp_path)


def test_class_folders_with_stray_files_are_not_boxes(tmp_path):
    write_colours(tmp_path, 2)
    strays = {
        "=green/0.txt": "a caption",
        "=green/1.xml": "<meta/>",
        "info.json": '{"file_name": 1}',
        "train.txt": "0 1",
    }
    for name, text in strays.items():
        write(tmp_path / name, text)
    (tmp_path / "gone.json").symlink_to("nowhere")
    assert not BoxListing(tmp_path)


def test_with_no_validation_split_one_is_set_aside(tmp_path):
    write_shapes(tmp_path, "voc")
    shutil.rmtree(tmp_path / "ImageSets")
    examples = read(tmp_path)
    assert (len(examples.train), len(examples.validation), examples.held_out[0]) == (41, 7, "validation")
    assert not {scene.name for scene in examples.train} & {scene.name for scene in examples.validation}


@pytest.mark.parametrize("crop", [(64, 64), (50, 77)])
def test_boxes_and_masks_move_with_the_picture(outlined, crop):
    views = SceneViews(outlined.train, PREPROCESS.model_copy(update={"resize": crop, "crop": crop}), "rotate")
    checked = 0
    for index, view in np.ndindex(6, 8):
        picture, target = views.picture(index, view), views.target(index, view, masks=True)
        for box, label, mask in zip(target["boxes"], target["labels"], target["masks"], strict=True):
            assert np.abs(np.median(picture[mask > 0], 0) - SHAPES[outlined.classes[label]]).max() < 10
            if label == 1:  # a square fills its box
                assert np.abs(Image.fromarray(mask).getbbox() - box).max() <= 1
                checked += 1
    assert checked > 20


def guesses(scenes, seed):
    random, found = np.random.default_rng(seed), []
    for scene in scenes:
        boxes = np.tile(scene.boxes, (2, 1)) + random.normal(0, 4, (2 * len(scene.boxes), 4))
        found.append(Found(scene.size, boxes, random.random(len(boxes)), np.tile(scene.labels, 2), None))
    return found


def test_the_truth_scores_one_and_nothing_scores_zero(outlined):
    scenes = outlined.test
    truth = [Found(s.size, s.boxes, np.ones(len(s.boxes)), s.labels, [*map(encoded, s.masks(s.size))]) for s in scenes]
    figures = detection_figures(scenes, truth, outlined.classes)
    assert [figures[key] for key in ("map50", "map50_95", "ap_small", "mask_map50_95")] == pytest.approx([1] * 4)
    assert figures["ap_large"] is None
    nothing = [Found.of(np.zeros((300, 6), np.float32), PREPROCESS, scene.size) for scene in scenes]
    assert detection_figures(scenes, nothing, outlined.classes)["map50"] == 0


def test_the_jackknife_is_that_of_the_coco_evaluator(outlined):
    scenes, found = outlined.test, guesses(outlined.test, 0)
    whole = AveragePrecision(scenes, found, 2)
    left_out = np.array(
        [
            AveragePrecision(scenes[:n] + scenes[n + 1 :], found[:n] + found[n + 1 :], 2).figures()["map50"]
            for n in range(8)
        ]
    )
    assert 0.2 < whole.map50().value == pytest.approx(whole.figures()["map50"]) and left_out.std() > 0
    assert whole.pseudo_values() - whole.map50().value == pytest.approx(7 * (left_out.mean() - left_out))


def test_each_size_and_class_has_the_coco_evaluators_precision(outlined):
    whole = AveragePrecision(outlined.test, guesses(outlined.test, 0), 2)
    parts, table = whole.pseudo_values_by_part("ab"), whole._run.eval["precision"][0, :, :, :, -1]
    sizes = zip(["Small objects", "Medium objects", "Large objects"], np.moveaxis(table, 2, 0)[1:], strict=True)
    expected = {name: own[own >= 0].mean() for name, own in sizes if own.max() >= 0}
    expected |= dict(zip(["Class a", "Class b"], whole.by_class(), strict=True))
    assert {name: own.mean() for name, own in parts.items()} == pytest.approx(expected) and len(expected) > 2


def test_the_threshold_parts_right_from_wrong(outlined):
    found = [
        Found(
            s.size,
            np.vstack([s.boxes, [0, 0, 3, 3]]),
            np.array([0.7] * len(s.boxes) + [0.4]),
            np.append(s.labels, 0),
            None,
        )
        for s in outlined.test
    ]
    assert AveragePrecision(outlined.test, found, 2).best_threshold() == 0.7


POSE = "0 0.5 0.5 0.5 0.5 0.45 0.3 0.55 0.3 0.5 0.7"


def write_pose(folder, row, settings):
    for number, split in enumerate(["train", "train", "val"]):
        write(folder / f"images/{split}/{number}.png", shapes_scene(number)[0])
        write(folder / f"labels/{split}/{number}.txt", row)
    write(folder / "data.yaml", f"names: [leaf]\n{settings}")
    return BoxListing(folder)


@pytest.mark.parametrize(("row", "shape"), [(POSE, "[3, 2]"), ("0 0.5 0.5 0.5 0.5 0.4 0.4 2 0 0 0", "[2, 3]")])
def test_keypoints_are_left_out_and_never_read_as_a_polygon(tmp_path, row, shape):
    examples = read_scenes(write_pose(tmp_path, row, f"kpt_shape: {shape}"))
    assert examples.train[0].boxes.tolist() == [[24, 16, 72, 48]]
    assert "Objects whose keypoints are left out: 3." in examples.notes
    with pytest.raises(tersa.TersaError, match="polygons, or boxes followed by keypoints"):
        read_scenes(write_pose(tmp_path, row, ""))
    assert read_scenes(write_pose(tmp_path, POSE, "kpt_shape: []")).train[0].outlined


@pytest.mark.parametrize("place", ["configs/data.yaml", "data.yaml"])
def test_the_path_in_data_yaml_is_followed(tmp_path, place):
    data = write_shapes(tmp_path / "sets/shapes", "yolo", {"first": range(3), "second": [100, 101]})
    write_shapes(tmp_path / "other", "yolo", {"first": [5]})
    names = (data / "data.yaml").read_text().splitlines()[-1]
    (data / "data.yaml").unlink()
    for path in data, os.path.relpath(data, (tmp_path / place).parent):
        file = write(tmp_path / place, f"path: {path}\ntrain: images/first\nval: images/second\n{names}")
        examples = read_scenes(BoxListing(file))
        assert (len(examples.train), {scene.path.stem for scene in examples.validation}) == (3, {"100", "101"})
    with pytest.raises(tersa.TersaError, match="its `path`, gone, is not a folder"):
        BoxListing(write(tmp_path / "empty/data.yaml", f"path: gone\n{names}"))


def test_a_coco_file_of_images_alone_does_not_stop_the_others(tmp_path):
    write_shapes(tmp_path, "coco", {"train": range(3), "val": [100], "test": [200]})
    for file in list(tmp_path.glob("annotations/*")):
        fields = json.loads(file.read_text())
        file.unlink()
        write(
            file.with_name(file.name.removeprefix("instances_")),
            json.dumps({k: v for k, v in fields.items() if "test" not in file.name or k != "annotations"}),
        )
    examples = read_scenes(BoxListing(tmp_path))
    assert len(examples.train) == 3 and "Images left out as test2017.json has no annotations: 1." in examples.notes

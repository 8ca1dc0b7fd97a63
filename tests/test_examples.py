"""Data to train on: its classes, its splits and its views."""

import gzip
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import DIGITS, PREPROCESS, idx, picture, write_mnist, write_pictures
from hypothesis import given
from hypothesis import strategies as st

from tersa import TersaError
from tersa.data.augment import augmented
from tersa.data.examples import read_examples
from tersa.data.listing import Listing


def labelled(examples, part):
    data = getattr(examples, part)
    return {
        name.rpartition("/")[2]: examples.classes[label] for name, label in zip(data.names, data.labels, strict=True)
    }


@pytest.mark.parametrize(
    "files",
    [
        "train/cat/a.png train/sea_lion/b.png val/cat/c.png val/sea_lion/d.png",
        "archive/pets/Train/cat/a.png archive/pets/Train/sea_lion/b.png archive/pets/valid/cat/c.png "
        "archive/pets/valid/sea_lion/d.png",
        "train/cat/2023/a.png train/sea_lion/2024/b.png val/Cat/c.png val/Sea-Lion/d.png test/unlabelled.png",
        "cat/a.png sea_lion/b.png val/cat/c.png val/sea_lion/d.png",
    ],
)
def test_class_folders_as_people_keep_them(tmp_path, files):
    examples = read_examples(write_pictures(tmp_path, files.split()))
    assert labelled(examples, "train") == {"a.png": "cat", "b.png": "sea_lion"}
    assert labelled(examples, "validation") == {"c.png": "cat", "d.png": "sea_lion"}
    assert not examples.test


def test_a_table_gives_labels_and_splits(tmp_path):
    write_pictures(tmp_path, [f"{name}.png" for name in "abcdef"])
    (tmp_path / "my.csv").write_text("Split;file;label\ntrain;a;10\nTrain;b;2.0\nval;c;2\ntest;d;10\ntrain;e;\n")
    examples = read_examples(tmp_path / "my.csv")
    assert examples.classes == ("2", "10")
    parts = [labelled(examples, part) for part in ("train", "validation", "test")]
    assert parts == [{"a.png": "10", "b.png": "2"}, {"c.png": "2"}, {"d.png": "10"}]
    assert examples.notes == ["'2.0' and '2' were taken as one class.", "Images left out as they have no label: 2."]


def test_a_split_column_is_never_misread_in_silence(tmp_path):
    write_pictures(tmp_path, [f"{name}.png" for name in "abcde"])
    (tmp_path / "labels.csv").write_text("file,label,set\na,0,\uff54rain\nb,1,train\nc,0,val\nd,1,holdout\n")
    examples = read_examples(tmp_path)
    assert len(examples.train) == 2 and "'holdout' is not train, val or test" in examples.notes[0]
    (tmp_path / "labels.csv").write_text("file,split\na,train\nb,train\nc,val\n")
    with pytest.raises(TersaError, match="has no labels"):
        read_examples(tmp_path)


@pytest.mark.parametrize("classes", [["car", "plane", "train"], ["A", "A-", "a"]])
def test_names_that_only_look_like_a_split_or_a_misspelling_are_classes(tmp_path, classes):
    write_pictures(tmp_path, [f"{name}/{number}.png" for name in classes for number in range(2)])
    examples = read_examples(tmp_path)
    assert sorted(examples.classes) == classes
    assert ("'train' was taken as a class" in examples.notes[0]) == ("train" in classes)
    assert Counter(Listing(tmp_path).matched(examples.classes).labels) == {0: 2, 1: 2, 2: 2}


def test_validation_is_split_off_by_class_and_parts_no_copies(tmp_path):
    counts = {"common": 80, "rare": 20, "single": 1}
    write_pictures(tmp_path, [f"{name}/{number}.png" for name, count in counts.items() for number in range(count)])
    for number in range(19):
        shutil.copy(tmp_path / f"common/{number}.png", tmp_path / f"common/copy {number}.png")
    (tmp_path / "rare/broken.png").write_text("no")
    examples = read_examples(tmp_path)
    held = Counter(examples.validation.labels)
    assert (len(examples.train), held.total(), len(examples.skipped)) == (102, 18, 1)
    assert 3 <= held[1] <= 6 and held[2] == 0
    assert not any("copies" in note for note in examples.notes)
    assert read_examples(tmp_path).digest == examples.digest
    picture(999).save(tmp_path / "single/0.png")
    assert read_examples(tmp_path).digest != examples.digest


def test_copies_across_given_splits_are_counted(tmp_path):
    write_pictures(tmp_path, ["train/a/1.png", "train/b/2.png"])
    shutil.copytree(tmp_path / "train/a", tmp_path / "val/a")
    assert read_examples(tmp_path).notes[-1].endswith("flatter the accuracy: 1.")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("cat/a.png cat/b.png", "only one class, 'cat'"),
        ("train/cat/a.png val/cat/b.png", "only one class, 'cat'"),
        ("a.png b.png", "no labels"),
        ("train/cat/a.png train/dog/b.png val/emu/c.png", "no images to train on: 'emu'"),
        ("cat/a.png dog/b.png", "none can be set aside"),
    ],
)
def test_data_that_cannot_be_learned_is_refused(tmp_path, files, message):
    with pytest.raises(TersaError, match=message):
        read_examples(write_pictures(tmp_path, files.split()))


@pytest.mark.parametrize(("inside", "joint", "suffix"), [("", "-", ".gz"), ("", ".", ""), ("MNIST/raw", "-", "")])
def test_mnist_files(tmp_path, inside, joint, suffix):
    write_mnist(tmp_path / inside, joint, suffix)
    examples = read_examples(tmp_path)
    assert (examples.classes, len(examples.train), len(examples.validation)) == (("9", "10"), 17, 3)
    for name, image, label in zip(examples.test.names, examples.test.pictures, examples.test.labels, strict=True):
        row = 20 + int(name.removeprefix("test/"))
        assert np.array_equal(image, DIGITS[row]) and label == row % 2
    assert Counter(read_examples(tmp_path, max_images=4).test.labels) == {0: 2, 1: 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", idx(DIGITS[:20])[:-1], "cut short"),
        ("train-images-idx3-ubyte", gzip.compress(idx(DIGITS[:20])), "end its name in .gz"),
        ("train-images-idx3-ubyte", b"\0\0\x08\x03" + b"\xff" * 12, "must hold from 1 to"),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(DIGITS[:20]))[:99], "cannot be unpacked"),
        ("train-labels-idx1-ubyte", idx(np.zeros(3)), "20 images, but .* 3 labels"),
        ("emnist-train-images-idx3-ubyte", b"", "several MNIST-format data sets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_mnist_files_are_named(tmp_path, name, content, message):
    write_mnist(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TersaError, match=message):
        read_examples(tmp_path)


@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    resize=st.sampled_from([40, (32, 32)]),
    augment=st.sampled_from(["crop", "flip", "rotate"]),
    seed=st.integers(0, 999),
)
def test_a_view_has_the_models_shape_and_follows_its_seed(size, resize, augment, seed):
    preprocess = PREPROCESS.model_copy(update={"resize": resize, "crop": (32, 24)})
    first, again = (augmented(picture(0, size), preprocess, augment, np.random.default_rng(seed)) for _ in range(2))
    assert first.shape == (32, 24, 3) and np.array_equal(first, again)


def test_only_flip_and_rotate_mirror():
    ramp = picture().convert("L").point(lambda _: 0)
    ramp.putdata([5 * x for _ in range(40) for x in range(48)])

    def directions(augment):
        views = (augmented(ramp.convert("RGB"), PREPROCESS, augment, np.random.default_rng(seed)) for seed in range(30))
        return {np.sign(int(view[0, -1, 0]) - int(view[0, 0, 0])) for view in views}

    assert [directions(augment) for augment in ("crop", "flip", "rotate")] == [{1}, {1, -1}, {1, -1, 0}]

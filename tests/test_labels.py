import json

import pyarrow.parquet
import pytest
from helpers import write_pictures

from tersa import TersaError
from tersa.adapt.imagenet import default_labels
from tersa.data.classes import ClassNames
from tersa.data.dataset import UNLABELLED
from tersa.data.listing import Listing

CLASSES = ["tabby, tabby cat", "Great Dane", "café"]


def open_dataset(path, classes):
    return Listing(path).matched(classes)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("n01443537", 1),
        ("n01443537_goldfish", 1),
        ("goldfish, Carassius auratus", 1),
        ("Carassius_auratus", 1),
        ("great-white-shark", 2),
        ("007", 7),
        ("7.0", 7),
        ("#1", 1),
        ("#1 goldfish, Carassius auratus", 1),
        ("#2 goldfish", None),
        ("1000", None),
        ("n99999999", None),
        ("holiday", None),
    ],
)
def test_imagenet_names(name, index):
    assert ClassNames(default_labels(1000)).index(name) == index


def test_a_shared_name_matches_no_class():
    assert ClassNames(["crane", "crane", "dog"]).index("crane") is None


def test_numeric_labels_are_names_not_positions():
    names = ClassNames(["1", "10", "2"])
    assert [names.index(name) for name in ("2", "02", "10", "0")] == [2, 2, 1, None]


@pytest.mark.parametrize(
    "files",
    [
        ["cafe\u0301/a.png", "great_dane/b.png"],
        ["train/café/a.png", "val/Great Dane/b.png"],
        ["café/0/a.png", "great dane/misc/b.png"],
        ["2023/café/a.png", "2024/may/1/b.png"],
    ],
)
def test_class_folders_match_by_name_not_position(tmp_path, files):
    dataset = open_dataset(write_pictures(tmp_path, files), CLASSES)
    assert (dataset.labels, dataset.notes) == ([2, 1], [])


def test_strange_folders_give_no_labels_and_say_so(tmp_path):
    dataset = open_dataset(write_pictures(tmp_path, ["café/a.png", "home/b.png", "work/c.png"]), CLASSES)
    assert dataset.labels == [UNLABELLED] * 3
    assert "'home', 'work'" in dataset.notes[0]


def test_one_strange_folder_leaves_the_other_labels(tmp_path):
    dataset = open_dataset(write_pictures(tmp_path, ["café/a.png", "misc/b.png", "tabby/c.png"]), CLASSES)
    assert dataset.labels == [2, UNLABELLED, 0]
    assert "'misc'" in dataset.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        'file,label\n1.png,"tabby, tabby cat"\nsub/2.png,café\n',
        "\ufeffFile Name;Class\r\n1.png;tabby, tabby cat\r\nsub\\2.png;café\r\n;\r\n",
        "1.png\ttabby, tabby cat\n2.PNG\tcafé",
        "sep=;\nMy labels, 2024;;\n\nlabel;image;notes\n tabby ; ./1.png ;\nCafé;2;blurred\n",
        ",file,label\n1,sub/2.png,2.0\n2,1.png,0.0\n",
        "path,label\nC:\\data\\1.png,0\n/home/me/data/sub/2.png,2\n",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    write_pictures(tmp_path, ["1.png", "sub/2.png", "unlisted.png"])
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert open_dataset(tmp_path, CLASSES).labels == [0, 2, UNLABELLED]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,café".encode("cp1252"), "not UTF-8"),
        (b"a.png,0\na.png,1", "line 2: 'a.png' is both"),
        (b"a.png,0\nb.png,1", "line 2: 'b.png' could be"),
        (b"file,x,y\na.png,3,1", "Head one of them `label`"),
        (b"file,label\nz.png,0", "No row"),
        (b"", "No row"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, message):
    write_pictures(tmp_path, ["a.png", "x/b.png", "y/b.png"])
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(TersaError, match=message):
        open_dataset(tmp_path, CLASSES)


def test_rows_for_missing_files_are_counted_wherever_they_stand(tmp_path):
    write_pictures(tmp_path, ["a 1.png"])
    (tmp_path / "labels.csv").write_bytes("file,label\ngone.png,0\na\u00a01.png,1\nlost.png,2".encode())
    dataset = open_dataset(tmp_path, CLASSES)
    assert (dataset.labels, dataset.notes) == ([1], ["Rows of labels.csv that name no image in its folder: 2."])


def labelled(folder, names, text):
    write_pictures(folder, names)
    (folder / "labels.csv").write_text(text)
    return open_dataset(folder, ["a", "b;c|d"])


@pytest.mark.parametrize("closing", ["ok", 'wide 3"', '"small'])
def test_a_stray_quote_is_named_with_its_line(tmp_path, closing):
    with pytest.raises(TersaError, match="line 3: a quote opens here"):
        labelled(tmp_path, ["1.png", "2.png", "3.png"], f'file,label,note\n1.png,a,\n2.png,a,"big\n3.png,a,{closing}\n')


@pytest.mark.parametrize(
    "text",
    [
        "001.png,a\n010.png,b;c|d",
        "1,a\n10,b;c|d",
        "id,label\n1.0,a\n10.0,b;c|d",
        'file,label,note\n001.png,a,"x;y\nz;w\nsee\t010.png"\n010.png,b;c|d,',
        f"file,label,note\n001.png,a,{'x/' * 100_000}\n010.png,b;c|d,",
    ],
    ids=lambda text: text[:30],
)
def test_cells_may_hold_separators_and_numbers_may_lose_their_zeros(tmp_path, text):
    dataset = labelled(tmp_path, ["001.png", "010.png"], text)
    assert (dataset.labels, dataset.notes) == ([0, 1], [])


@pytest.mark.parametrize("header", ["", "id,label\n", "bild,art\n", "My labels\nbild,art\n"])
def test_rows_above_the_first_that_is_found_are_counted(tmp_path, header):
    dataset = labelled(tmp_path, ["x.png"], f"{header}u,a\nv,b;c|d\nx,a\n,a")
    assert (dataset.labels, dataset.notes) == ([0], ["Rows of labels.csv that name no image in its folder: 3."])


@pytest.mark.parametrize(("heading", "message"), [("id", "in column 'id'"), ("bild", "could number the rows")])
def test_row_numbers_do_not_stand_in_for_files_that_are_gone(tmp_path, heading, message):
    with pytest.raises(TersaError, match=message):
        labelled(tmp_path, ["1.png", "2.png"], f'"","{heading}","class"\n"1",17,"a"\n"2",18,"a"')


def test_a_table_overrules_other_folders_only_if_its_heading_says_that_it_holds_labels(tmp_path):
    write_pictures(tmp_path, ["monday/a.png", "monday/b.png", "tuesday/c.png"])
    rows = "monday/a.png,cat\nmonday/b.png,dog\ntuesday/c.png,cat\n"
    (tmp_path / "metadata.csv").write_text(f"file,label\n{rows}")
    assert Listing(tmp_path).labelling().single() == ["cat", "dog", "cat"]
    (tmp_path / "metadata.csv").write_text(f"file,photographer\n{rows}")
    with pytest.raises(TersaError, match="these disagree"):
        Listing(tmp_path).labelling()


@pytest.mark.parametrize("names", [None, ["café", "Great Dane"]])
def test_parquet_is_read_with_the_names_of_its_class_numbers(tmp_path, names):
    table = pyarrow.table({"file_name": ["a.png", "b.png"], "label": [1, 0], "thumbnail": [b"\xff", None]})
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, write_pictures(tmp_path, ["a.png", "b.png"]) / "metadata.parquet")
    assert open_dataset(tmp_path, CLASSES).labels == [1, 2 if names else 0]

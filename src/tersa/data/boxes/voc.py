"""Pascal VOC: one XML file per image."""

from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from tersa.data.boxes.drawn import Drawn, ImageIndex, Labels, Shape, check_bytes, malformed, numbers

MASKS = "SegmentationObject"
PEEK = 4096
CORNERS = "xmin", "ymin", "xmax", "ymax"


@dataclass
class _Element:
    """ElementTree's elements do not know their line."""

    line: int
    text: str = ""
    children: dict[str, list["_Element"]] = field(default_factory=dict)

    def child(self, tag: str) -> "_Element":
        return self.children.get(tag, [_Element(self.line)])[0]


def label_files(files: list[Path], image_index: ImageIndex) -> list[Path]:
    """Picks the XML files that could label an image."""
    xml = [file for file in files if file.suffix.lower() == ".xml"]
    return [file for file in xml if file in image_index or file.parent.name.casefold() == "annotations"]


def looks_like_voc(file: Path) -> bool:
    """Whether the file opens as Pascal VOC does."""
    with file.open("rb") as content:
        return b"<annotation" in content.read(PEEK).replace(b"\0", b"")


def read(files: list[Path], image_index: ImageIndex) -> Labels:
    """Reads the labels of all Pascal VOC files."""
    labels = Labels()
    for file in label_files(files, image_index):
        root = _parsed(file)
        # Its own name first: the one inside goes stale when files are renamed.
        image = image_index.labelled_by(file) or image_index.find(
            file.parent, root.child("filename").text.strip() or file.stem
        )
        palette = file.parent.parent / MASKS / f"{file.stem}.png"
        shapes = [
            _shape(file, element, (palette, number) if palette.is_file() else None)
            for number, element in enumerate(root.children.get("object", []), 1)
        ]
        size = root.child("size")
        width, height = (
            _number(file, size, side) if size.child(side).text.strip() else 0 for side in ("width", "height")
        )
        labels.add(image, Drawn(shapes, (width, height) if min(width, height) >= 1 else None), file)
    return labels


def _shape(file: Path, element: _Element, outline: tuple[Path, int] | None) -> Shape:
    if not (name := element.child("name").text.strip()):
        raise malformed(file, element.line, "this object has no <name>")
    return Shape(name, [_number(file, element.child("bndbox"), corner) for corner in CORNERS], outline)


def _number(file: Path, parent: _Element, tag: str) -> float:
    if tag not in parent.children:
        raise malformed(file, parent.line, f"<{tag}> is missing")
    try:
        return numbers([parent.child(tag).text.strip()])[0]
    except ValueError as error:
        raise malformed(file, parent.child(tag).line, f"in <{tag}>, {error}") from error


def _parsed(file: Path) -> _Element:
    check_bytes(file)
    parser, open_elements = expat.ParserCreate(), [_Element(1)]
    parser.buffer_text = True

    def start(tag: str, _: object) -> None:
        element = _Element(parser.CurrentLineNumber)
        open_elements[-1].children.setdefault(tag, []).append(element)
        open_elements.append(element)

    def text(data: str) -> None:
        if not open_elements[-1].children:
            open_elements[-1].text += data

    parser.StartElementHandler, parser.CharacterDataHandler = start, text
    parser.EndElementHandler = lambda _: open_elements.pop()
    try:
        parser.Parse(file.read_bytes(), True)
    except expat.ExpatError as error:
        raise malformed(file, error.lineno, f"it is not valid XML ({expat.ErrorString(error.code)})") from error
    except (ValueError, LookupError) as error:
        raise malformed(file, 1, "its encoding is not one that Tersa reads; save it as UTF-8") from error
    if "annotation" not in open_elements[0].children:
        raise malformed(file, 1, "it is not Pascal VOC, which opens with <annotation>")
    return open_elements[0].child("annotation")

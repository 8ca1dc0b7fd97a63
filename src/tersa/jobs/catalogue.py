"""What Tersa can work with."""

from tersa.adapt.compress.model import FAMILIES as COMPRESSED_FAMILIES
from tersa.adapt.source import FAMILIES
from tersa.models.attentions import all_attentions
from tersa.models.language.sizes import LANGUAGE_MODELS
from tersa.models.sequence.spec import PIXEL_MODEL
from tersa.models.uniform import SIZES
from tersa.nn.reducers import all_reducers


def catalogue() -> dict[str, dict[str, str]]:
    """Names and descriptions, by kind of part."""
    uniform = {name: f"UniForm, of widths {size.widths}; not pretrained" for name, size in SIZES.items()}
    pixels = {PIXEL_MODEL: "A classifier of images as sequences of pixels; not pretrained"}
    pretrained = dict.fromkeys(COMPRESSED_FAMILIES, "Pretrained; its attention can be compressed to a budget")
    return {
        "models": FAMILIES
        | {"detectors": "transformers' DETR family, torchvision's, and the ONNX files of Ultralytics"}
        | {"timm CNNs": "Any", "other image models": "Traced; for every job but train"}
        | uniform
        | pixels,
        "language models": {name: size.description for name, size in LANGUAGE_MODELS.items()} | pretrained,
        "layers": {name: one.description for name, one in all_attentions().items() if one.layer or one.block},
        "reducers": {name: (reducer.__doc__ or "").partition("\n")[0] for name, reducer in all_reducers().items()},
    }

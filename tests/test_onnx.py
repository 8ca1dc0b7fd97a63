"""A user's own ONNX file as MODEL."""

import contextlib
import json
import shutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
import transformers as hf
from helpers import (
    PREPROCESS,
    SAVED,
    builder_of,
    picture,
    pixels,
    quick_draft,
    randomized,
    tiny_vit,
    write,
    write_pictures,
)
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import tersa
from tersa.jobs.speedup.candidates import Candidate, Stage
from tersa.jobs.speedup.shipping import design_of
from tersa.jobs.speedup.subject import import_model
from tersa.kinds import resolve
from tersa.levers.int8 import Int8

CLASSES = ["a", "b", "c", "d"]
ML = "ai.onnx.ml"
STATED = {"mean": 0.5, "std": 0.5, "classes": CLASSES}
PICTURES = [picture(seed) for seed in range(200)]
FREE = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}


def network(*last):
    """Its answers depend on the picture."""
    body = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = randomized(nn.Sequential(*body, nn.Linear(32, 4)))
    with torch.no_grad():
        model[-1].weight *= 8
        model[-1].bias -= model(torch.from_numpy(np.stack([PREPROCESS(one) for one in PICTURES[:40]]))).mean(0)
    return nn.Sequential(model, *last).eval()


def exported(file, model=None, batch=1, **options):
    file.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model or network(), (pixels(batch),), file, **{"dynamo": False, "verbose": False} | options)
    return file


def changed(file, change):
    model = onnx.load(file, load_external_data=False)
    onnx.save(change(model) or model, file)
    return file


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": PREPROCESS(one)[None]} for one in PICTURES[:8])

    def get_next(self):
        return next(self.batches, None)


def quantized(file, form):
    exported(plain := file.with_stem("plain"), network(nn.Softmax(1)), opset_version=13, **FREE)
    if form == "dynamic":
        quantization.quantize_dynamic(plain, file, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(plain, file, Reader(), quantization.QuantFormat[form], **options)
    return file


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Branch(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


def branching(file):
    with warnings.catch_warnings(action="ignore"):
        return exported(file, torch.jit.script(nn.Sequential(Branch(), network(Branch()))))


def optimised(file, model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(file)
    onnxruntime.InferenceSession(exported(file.with_stem("plain"), model, opset_version=14, **FREE), options)
    return file


def with_auto_pad(mode):
    def change(model):
        for node in (node for node in model.graph.node if node.op_type == "Conv"):
            node.attribute.remove(next(one for one in node.attribute if one.name == "pads"))
            node.attribute.append(onnx.helper.make_attribute("auto_pad", mode))

    return lambda file: changed(exported(file, **FREE), change)


def swin():
    sizes = {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [1, 2],
        "window_size": 4,
    }
    model = hf.SwinForImageClassification(hf.SwinConfig(num_labels=4, attn_implementation="eager", **sizes))
    return nn.Sequential(randomized(model), Function(lambda output: output.logits)).eval()


def fixed_vit():
    return randomized(torchvision.models.VisionTransformer(32, 8, 1, 2, 32, 32, num_classes=4))


FORMS = {
    "opset 11": lambda file: exported(file, opset_version=11, keep_initializers_as_inputs=True, **FREE),
    "opset 23, external weights, a batch of 3": lambda file: exported(
        file, fixed_vit(), 3, dynamo=True, opset_version=23
    ),
    "attention in a batch of 2": lambda file: exported(file, fixed_vit(), 2, opset_version=14),
    "opset 7": lambda file: exported(file, opset_version=7, **FREE),
    "tokens before a batch of 17": lambda file: exported(file, fixed_vit(), 17, opset_version=14),
    "windows in a batch of 4": lambda file: exported(file, swin(), 4, opset_version=17),
    "a free batch that is reshaped to one row": lambda file: exported(
        file, network(Function(lambda x: x.view(1, 4))), **FREE
    ),
    "no batch in its output": lambda file: exported(file, network(Function(lambda x: x[0]))),
    "branches": branching,
    "fused convolutions": lambda file: optimised(file, network()),
    "fused attention": lambda file: optimised(file, fixed_vit()),
    **{mode: with_auto_pad(mode) for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")},
    "sigmoid": lambda file: exported(file, network(nn.Sigmoid()), output_names=["Identity_9"]),
    "not flattened": lambda file: exported(file, network(nn.Unflatten(1, (4, 1, 1)))),
    "float16": lambda file: changed(exported(file, network(nn.Softmax(1)), **FREE), convert_float_to_float16),
    **{form: lambda file, form=form: quantized(file, form) for form in ("QDQ", "QOperator", "dynamic")},
    **{
        name: lambda file, name=name: shutil.copyfile(SAVED / f"onnx/{name}.onnx", file)
        for name in ("keras", "keras-uint8", "paddle")
    },
}


def ends(session):
    return [
        (value.name, value.type, [size if isinstance(size, int) else None for size in value.shape])
        for value in (*session.get_inputs(), *session.get_outputs())
    ]


def called(session, pictures):
    """As the file's owner would, from the pictures' own bytes."""
    [(name, kind, shape), _] = ends(session)
    x = np.stack([PREPROCESS.read(one) for one in pictures[: shape[0]]])
    x = x if "uint8" in kind else (x / 127.5 - 1).astype(np.float16 if "16" in kind else np.float32)
    return session.run(None, {name: x if shape[3] == 3 else x.transpose(0, 3, 1, 2).copy()})[0]


def builder_for(file, target="onnxruntime", **options):
    return import_model(resolve(file, **options)).activation, builder_of(file, PICTURES[:8], target, **options)


def shipped(builder, plan, activation):
    candidate = Candidate((Stage(plan, "", 1, None, None),), (), 1, 0)
    return builder.build(design_of(builder, candidate, activation))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_comes_back_as_a_file_that_is_called_alike(form, tmp_path):
    file = FORMS[form](tmp_path / "model.onnx")
    activation, builder = builder_for(file, **({"classes": CLASSES} if "uint8" in form else STATED))
    old = onnxruntime.InferenceSession(file)
    pictures = (4 * PICTURES[:5])[: 1 if "one row" in form else 17]
    expected, is_int8 = called(old, pictures), form in ("QDQ", "QOperator", "dynamic")
    assert (builder.root.precision == "int8") == is_int8 and builder.root.gmacs > 5e-5
    assert (Int8 in builder.levers) != is_int8
    assert activation == ("sigmoid" if form == "sigmoid" else "softmax" if expected.min() >= 0 else None)

    for plan, tolerance in ((), 1e-4 if builder.reproduces else 0.02), ((Int8(),), 0.2):
        files = (built := shipped(builder, plan, activation)).files
        onnx.checker.check_model(onnx.load_from_string(files["model.onnx"]))
        new = onnxruntime.InferenceSession(files["model.onnx"])
        assert ends(new) == ends(old) or "one row" in form
        np.testing.assert_allclose(found := called(new, pictures), expected, atol=tolerance * abs(expected).max())
        own = built.runtime(builder.images.batch(5))
        np.testing.assert_allclose(own[: found.size // 4], found.reshape(-1, 4)[:5], atol=1e-3)


@pytest.mark.parametrize("target", ["portable", "openvino"])
def test_other_targets_keep_the_layout_and_the_type(target):
    activation, builder = builder_for(file := SAVED / "onnx/keras-uint8.onnx", target, classes=CLASSES)
    built = shipped(builder, (), activation)
    expected = called(onnxruntime.InferenceSession(file), PICTURES)
    np.testing.assert_allclose(built.runtime(builder.images.batch(2))[:1], expected, atol=1e-5)


@pytest.mark.parametrize("model", [network(nn.Softmax(1)), fixed_vit()], ids=["cnn", "vit"])
def test_a_portable_file_keeps_a_free_batch(model, tmp_path):
    file = exported(tmp_path / "model.onnx", model, 2, opset_version=14, **FREE)
    activation, builder = builder_for(file, "portable", **STATED)
    content, old = shipped(builder, (Int8(),), activation).files["model.onnx"], onnxruntime.InferenceSession(file)
    new, expected = onnxruntime.InferenceSession(content), called(old, PICTURES[:5])
    assert ends(new)[0] == ends(old)[0] and b"Scan" not in content
    np.testing.assert_allclose(called(new, PICTURES[:5]), expected, atol=0.2 * abs(expected).max())


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "openvino"])
def test_a_final_argmax_is_kept_and_the_scores_before_it_are_used(target, tmp_path):
    file = exported(tmp_path / "model.onnx", network(nn.Softmax(1), Function(lambda x: x.argmax(1).int())), **FREE)
    activation, builder = builder_for(file, target, **STATED)
    built, expected = shipped(builder, (), activation), network(nn.Softmax(1))(torch.tensor(builder.images.batch(5)))
    np.testing.assert_allclose(built.runtime(builder.images.batch(5)), expected.detach(), atol=1e-5)
    assert next(tersa.predict(file, PICTURES[0], **STATED))["score"] == pytest.approx(
        expected[0].max().item(), abs=0.02
    )
    if target != "openvino":
        old, new = map(onnxruntime.InferenceSession, (file, built.files["model.onnx"]))
        assert ends(new) == ends(old) and (called(new, PICTURES) == called(old, PICTURES)).all()


def test_one_of_several_outputs_is_kept_and_layers_in_float_are_named(tmp_path, quick_costs):
    model = network(Function(lambda x: (x[:, :2], x.argmax(1))))
    file = exported(tmp_path / "model.onnx", model, output_names=["some", "best"], **FREE)
    options = STATED | {"output_name": "best", "draft": False, "output": tmp_path / "fast"}
    report = tersa.speedup(file, PICTURES[:100], 30, **options).report
    assert "leaves out some. A file from `speedup` has only the output best." in " ".join(report["notes"])
    assert [name for name, *_ in ends(onnxruntime.InferenceSession(tmp_path / "fast/model.onnx"))] == ["x", "best"]
    assert tersa.verify(tmp_path / "fast", PICTURES[100:])["certificate"]["verdict"] == "certified"
    builder = builder_for(file, output_name="best", **STATED)[1]
    assert Int8((1,)).float_layers(builder) == ["/0/0.0/Conv (Conv)", "/0/0.6/Gemm (Gemm)"]
    assert report["float_layers"] == ["/0/0.6/Gemm (Gemm)"] * (report["chosen"]["precision"] == "int8")


def test_scores_that_end_as_a_table_are_read_before_that(tmp_path):
    """As Custom Vision and Core ML's converter write them."""

    def as_table(model):
        inputs = [model.graph.output[0].name]
        model.graph.node.append(
            onnx.helper.make_node("ZipMap", inputs, ["loss"], domain=ML, classlabels_strings=CLASSES)
        )
        model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="loss"))
        model.opset_import.add(domain=ML, version=1)

    expected = list(tersa.predict(file := exported(tmp_path / "model.onnx"), PICTURES[:2], **STATED))
    assert list(tersa.predict(changed(file, as_table), PICTURES[:2], **STATED)) == expected


def test_a_damaged_file_gives_a_result_or_a_message(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    content = stating(author="Rene")(exported(tmp_path / "model.onnx", model)).read_bytes()
    [expected] = tersa.predict(tmp_path / "model.onnx", PICTURES[0], **STATED)
    (file := tmp_path / "other.onnx").write_bytes(content.replace(b"Rene", b"Ren\xe9"))
    assert list(tersa.predict(file, PICTURES[0], **STATED)) == [expected]
    for place in range(0, len(content), 2):
        file.write_bytes(content[:place] + bytes([content[place] ^ (0x80, 1)[place % 4 // 2]]) + content[place + 1 :])
        with contextlib.suppress(tersa.TersaError):
            list(tersa.predict(file, PICTURES[0], scores="logits", **STATED))


class Bytes(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2).float() / 127.5 - 1


def test_a_file_gets_a_draft_and_serves_every_job(tmp_path, many_photos, monkeypatch, quick_costs, cli):
    """The file takes 8-bit pixels with their channels last, two at a time, and gives probabilities."""
    quick_draft(monkeypatch)
    monkeypatch.setattr("tersa.jobs.speedup.cascade.distil.RATE", 3e-3)
    file, model = tmp_path / "own/mine.ONNX", nn.Sequential(Bytes(), network(nn.Softmax(1))).eval()
    file.parent.mkdir()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.zeros(2, 32, 32, 3, dtype=torch.uint8),), file, dynamo=False)
    changed(file, lambda model: onnx.helper.set_model_props(model, {"names": str(dict(enumerate(CLASSES)))}))
    folder, draft = tmp_path / "fast", tiny_vit(outputs=None, depth=1, patch_size=(8, 8))
    report = tersa.speedup(file, many_photos, 10, draft=draft, output=folder).report
    assert (report["budget_met"], report["batch"], report["library"]) == (True, 2, "ONNX Runtime")
    assert report["draft"]["share"]["value"] > 0.1

    old, new = (onnxruntime.InferenceSession(path) for path in (file, folder / "model.onnx"))
    assert ends(new) == ends(old) and new.get_modelmeta().custom_metadata_map == old.get_modelmeta().custom_metadata_map
    assert not (folder / "config.json").exists() and repr(ends(old)[0][0]) in (folder / "README.md").read_text()
    rows, own = (list(tersa.predict(one, PICTURES[:41])) for one in (file, folder))
    assert rows[0]["score"] == pytest.approx(called(old, PICTURES)[0].max())
    assert own[0]["score"] == pytest.approx(called(new, PICTURES)[0].max())
    assert np.mean([a["label"] == b["label"] for a, b in zip(rows, own, strict=True)]) > 0.8

    labelled = write_pictures(tmp_path / "labelled", [f"{row['label']}/{n}.png" for n, row in enumerate(rows)])
    assert tersa.evaluate(file, labelled)["top1"] == 1
    assert [row["runtime"] for row in tersa.bench([file], rounds=1)["models"]] == [
        "ONNX Runtime, padded to a batch of 2"
    ]
    fresh = [picture(seed) for seed in range(1000, 1200)]
    assert tersa.verify(folder, fresh, max_drop=20)["certificate"]["verdict"] == "certified"
    changed(file, lambda model: model.graph.initializer[0].CopyFrom(zeroed(model.graph.initializer[0])))
    with pytest.raises(tersa.TersaError, match="has changed since"):
        tersa.verify(folder, fresh)
    assert "Pass its folder" in cli("predict", folder / "model.onnx", labelled)[2]


def zeroed(tensor):
    return onnx.numpy_helper.from_array(0 * onnx.numpy_helper.to_array(tensor), tensor.name)


def test_the_folder_of_the_file_is_never_replaced(tmp_path):
    before = (file := exported(tmp_path / "own/model.onnx")).read_bytes()
    with pytest.raises(tersa.TersaError, match="never replaced"):
        tersa.speedup(file, output=file.parent, force=True, **STATED)
    assert file.read_bytes() == before


PADDLE = """PreProcess:
  transform_ops:
  - ResizeImage: {resize_short: 36}
  - CropImage: {size: 32}
  - NormalizeImage: {scale: 1.0/255.0, mean: [0.1, 0.2, 0.3], std: [0.4, 0.5, 0.6], order: ''}
  - ToCHWImage:
PostProcess:
  Topk: {topk: 5, label_list: [a, b, c, d]}
"""
COLOURS = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
TIMM = COLOURS | {"input_size": [3, 32, 32], "crop_pct": 0.875, "interpolation": "bicubic"}
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "imgsz": "[32, 32]", "names": str(dict(enumerate(CLASSES)))}
STANDARD = {"Image.BitmapPixelFormat": "Bgr8", "labels": "a,b,c,d"}


def described(folder, files=(), metadata=(), place="model.onnx", **options):
    file = exported(folder / place, **options)
    for name, text in dict(files).items():
        write(folder / name, text if isinstance(text, str) else json.dumps(text))
    return changed(file, lambda model: onnx.helper.set_model_props(model, dict(metadata)))


@pytest.mark.parametrize(
    ("files", "metadata", "expected"),
    [
        ({"inference.yml": PADDLE}, {}, COLOURS | {"resize": (36, 36), "keep_shape": True, "antialias": False}),
        ({"config.json": {"pretrained_cfg": TIMM, "label_names": CLASSES}}, {}, COLOURS | {"resize": 36}),
        ({"inference.yml": PADDLE.replace("36}", "36, backend: pil}")}, {}, {"antialias": True}),
        ({}, STANDARD | {"image.nominalpixelrange": "normalized_1_1"}, {"bgr": True, "mean": (0.5,) * 3}),
        ({}, STANDARD | {"Image.NominalPixelRange": "NominalRange_0_255"}, {"std": (1 / 255,) * 3}),
        ({}, ULTRALYTICS, {"mean": (0, 0, 0), "std": (1, 1, 1), "resize": 32}),
        ({"labels.txt": "\ufeffa\r\nb\r\nc\r\nd\r\n"}, {"mean": "[0.1, 0.2, 0.3]", "std": "0.4,0.5,0.6"}, COLOURS),
    ],
)
def test_the_input_and_the_classes_are_read_where_they_are_stated(files, metadata, expected, tmp_path):
    spec = resolve(described(tmp_path, files, metadata)).original().spec
    assert spec.labels == tuple(CLASSES) and spec.preprocess.model_dump(include=set(expected)) == expected


def test_a_repository_with_free_axes_is_read_as_its_processor_says(tmp_path):
    free = {"input_names": ["x"], "dynamic_axes": {"x": dict(enumerate("nchw"))}}
    config = {"id2label": dict(enumerate(CLASSES)), "problem_type": "multi_label_classification"}
    file = described(tmp_path, {"config.json": config}, place="onnx/model.onnx", **free)
    (processor := hf.ViTImageProcessor(size={"height": 40, "width": 48}, image_mean=[0.1] * 3)).save_pretrained(
        tmp_path
    )
    [row], x = tersa.predict(file, picture()), processor(picture(), return_tensors="pt")["pixel_values"]
    assert row["score"] == pytest.approx(network()(x).sigmoid().max().item(), abs=0.01)


def test_flags_state_the_rest_and_other_tasks_need_no_classes(tmp_path):
    file, x = described(tmp_path), torch.from_numpy(PREPROCESS.read(picture()).copy()).permute(2, 0, 1)[None].float()
    [row] = tersa.predict(file, picture(), mean="0", std="1/255", task="regression")
    np.testing.assert_allclose(row["values"], network()(x)[0].detach(), rtol=1e-4)


@pytest.mark.parametrize(("last", "files"), [(nn.Softmax(1), {}), (nn.Identity(), {"labels.txt": "a\nb\nc\nd"})])
def test_a_map_with_a_softmax_or_a_list_of_its_classes_is_a_segmenters(last, files, tmp_path):
    file = described(tmp_path, files, model=nn.Sequential(nn.Conv2d(3, 4, 1), last))
    if files:
        assert list(next(tersa.predict(file, picture(), mean=0, std=1))["shares"]) == CLASSES
    else:
        with pytest.raises(tersa.TersaError, match="Pass --classes, with a file of 4 lines"):
            next(tersa.predict(file, picture(), mean=0, std=1))


def with_operator(model):
    model.graph.node[1].domain = "acme"
    model.opset_import.add(domain="acme", version=1)


def outside(location):
    def change(model):
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
        model.graph.initializer[0].ClearField("raw_data")

    return change


def linked(file):
    (file.parent / "link.bin").symlink_to(write(file.parents[1] / "secret", "private"))
    return changed(file, outside("link.bin"))


def with_output(name):
    def change(model):
        model.graph.node.append(onnx.helper.make_node("Identity", [model.graph.output[0].name], [name]))
        model.graph.output.add(name=name, type=model.graph.output[0].type)

    return change


def beside(name, text):
    return lambda file: write(file.parent / name, text)


def stating(**metadata):
    return lambda file: changed(file, lambda model: onnx.helper.set_model_props(model, metadata))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (str, {}, "Pass --mean and --std.*--classes"),
        (str, {"mean": 0.5, "classes": CLASSES}, "Pass --mean and --std"),
        (str, {"mean": 0.5, "std": 0.5}, "Pass --classes, with a file of 4 lines"),
        (str, STATED | {"image_size": 64}, "takes 3×32×32 values per image, but --image-size"),
        (str, STATED | {"weights": "a.pth"}, "has its own weights"),
        (stating(mean="0", std="1"), {}, "from 0 to 1, or from 0 to 255"),
        (stating(mean="[124, 116, 104]", std="[58, 57, 57]"), {}, "Pass --mean and --std"),
        (stating(**ULTRALYTICS | {"task": "detect"}), {}, "fit no detector of Ultralytics"),
        (beside("classes.txt", "a\nb"), {"mean": 0, "std": 1}, "has 4 classes, but classes.txt names 2"),
        (lambda file: beside("labels.txt", "d\nc\nb\na")(stating(**ULTRALYTICS)(file)), {}, "and labels.txt differ"),
        (stating(**ULTRALYTICS, **{"Image.NominalPixelRange": "Normalized_1_1"}), {}, "differ on how pixels are"),
        (stating(**{"Image.ColorSpaceGamma": "Linear"}), {}, "Gamma is linear.*Pass --mean and --std"),
        (beside("config.json", "{"), STATED, "config.json cannot be read"),
        (beside("inference.yml", PADDLE.replace("ToCHW", "Pad")), {}, "cannot reproduce its step PadImage"),
        (lambda file: changed(file, with_operator), STATED, "acme:Relu.*custom operators"),
        (lambda file: changed(file, outside("../secret")), STATED, "outside its own folder"),
        (lambda file: changed(file, outside("/etc/hostname")), STATED, "outside its own folder"),
        (linked, STATED, "outside its own folder"),
        (lambda file: changed(file, outside("gone.data")), STATED, "gone.data, which is missing"),
        (lambda file: changed(file, with_output("features")), STATED, "features. Pick one with --output-name"),
        (lambda file: changed(file, with_output("pred_boxes")), STATED, "is a detector"),
        (str, STATED | {"output_name": "x"}, "has no output 'x'"),
        (lambda file: exported(file, network(Function(lambda x: x > 0))), STATED, "is bool.*--output-name"),
        (str, STATED | {"resize": "40,40"}, "but --resize gives 3×40×40. Give that size with --crop"),
        (lambda file: file.write_bytes(file.read_bytes()[:999]), STATED, "not an ONNX model, or not a whole one"),
        (lambda file: file.write_text(""), STATED, "not an ONNX model"),
        (lambda file: file.unlink(), STATED, "does not exist"),
    ],
)
def test_a_refusal_names_its_cause(change, options, message, tmp_path):
    change(file := exported(tmp_path / "own/model.onnx"))
    with pytest.raises(tersa.TersaError, match=message):
        tersa.speedup(file, **options)


@pytest.mark.parametrize("blobs", [("models--a/blobs",) * 2, ("blobs/1a", "blobs/2b")])
def test_files_that_are_links_into_a_cache_are_read(blobs, tmp_path):
    """As the Hugging Face cache keeps them, for one repository or for all."""
    model = onnx.load(plain := exported(tmp_path / "model.onnx"))
    onnx.save(model, plain, save_as_external_data=True, location="model.onnx_data")
    (file := tmp_path / "models--a/snapshots/0/onnx/model.onnx").parent.mkdir(parents=True)
    for number, name in enumerate(["model.onnx", "model.onnx_data"]):
        (blob := tmp_path / blobs[number] / str(number)).parent.mkdir(parents=True, exist_ok=True)
        file.with_name(name).symlink_to((tmp_path / name).rename(blob))
    _, builder = builder_for(file, **STATED)
    expected = network()(torch.from_numpy(builder.images.batch(2))).detach()
    np.testing.assert_allclose(builder.runtime(())(builder.images.batch(2)), expected, atol=1e-4)

"""Each target's folder, in its own runtime and in those of others. The recipes are the manual's."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import (
    CHROMIUM,
    PREPROCESS,
    blocks,
    builder_of,
    copy_run,
    design_of_graph,
    file_of,
    in_int8,
    lively,
    needs_chromium,
    picture,
    pixels,
    private_report,
    quick_draft,
    tiny_vit,
)
from playwright.sync_api import sync_playwright
from test_cascade import X as DRAFTED_X
from test_cascade import builder_for, draft_of, joined
from test_traced import Function, Hybrid
from torch import nn

import tersa
from tersa.deploy.hub_configs import hub_configs
from tersa.graph.from_module import trace_module
from tersa.graph.from_vit import vit_graph
from tersa.graph.session import DRAFTED, Session, _output_named
from tersa.levers.int8 import Int8
from tersa.models.traced_spec import TracedSpec
from tersa.targets import find_target

RUNTIMES = Path(sys.prefix, "runtimes")
needs_runtimes = pytest.mark.skipif(not RUNTIMES.is_dir(), reason="needs `make runtimes`")
X = np.stack([*(PREPROCESS(picture(seed)) for seed in range(900, 939)), pixels(1)[0]])  # no draft is sure of the last
SPEC = TracedSpec(traced="Any", preprocess=PREPROCESS, output_shape=(4,), labels=tuple("abcd"))


def recipe(word, language="python"):
    [block] = [block for block in blocks("serving", language) if word in block]
    return block


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def assert_same_answers(actual, expected):
    """Runtimes round int8 differently, and a rounding can tip a merge."""
    actual = np.reshape(actual, expected.shape)
    assert (actual.argmax(1) == expected.argmax(1)).mean() >= 0.95
    assert np.median(abs(actual - expected)) < 0.02 * expected.std()


@pytest.fixture(scope="module")
def home(tmp_path_factory, drafted, checkpoint, many_photos):
    """The manual's folders. Each later target goes on from the first one's work."""
    home = tmp_path_factory.mktemp("targets")
    copy_run(drafted, home / "fast-vit")
    picture(5, (32, 32)).save(home / "cat.png")
    picture(5).save(home / "cat.jpg")
    with pytest.MonkeyPatch.context() as patch:
        quick_draft(patch)
        patch.setattr("tersa.jobs.speedup.shipping.resident_mb", lambda *_: 1.0)
        patch.setattr("tersa.jobs.speedup.reference.gives_the_same", lambda *_: pytest.fail("The original ran again"))
        for target in "openvino", "portable":
            folder = copy_run(drafted, home / f"fast-{target}")
            tersa.speedup(checkpoint, many_photos, 6, reducer="topk", target=target, output=folder, resume=True)
    return home


@pytest.mark.parametrize(
    ("target", "word"), [("vit", '"fast-vit/model'), ("openvino", "openvino"), ("portable", "cv2")]
)
def test_the_report_the_loaders_and_the_recipes_agree(drafted, home, many_photos, monkeypatch, target, word):
    report, model = private_report(folder := home / f"fast-{target}"), tersa.load(folder)
    assert (report["target"], report["chosen"]["precision"]) == (target.replace("vit", "onnxruntime"), "int8")
    assert (folder / "model.onnx").exists() != (target == "openvino") and report["budget_met"]
    rows = list(tersa.predict(folder, [many_photos / name for name in report["images"]["calibration"]], show_path=True))
    assert 0.2 < np.mean([row["path"] == "draft" for row in rows]) == report["draft"]["share"]["value"] < 1
    expected, by_draft = model.route(X)
    assert 0 < by_draft.mean() < 1
    own = re.findall(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text())[1]
    for place, lines in (home, recipe(word)), (folder, own):
        assert word == "cv2" or 0 < lines.lower().index("telemetry") < lines.index(f"import {report['target']}")
        monkeypatch.chdir(place)
        for number in by_draft.argmax(), by_draft.argmin():
            exec(lines, names := {"pixels": X[number][None]})
            np.testing.assert_allclose(names["outputs"][0], expected[number], atol=0.1)


def test_openvino_runs_it_in_int8_and_reports_no_usage():
    vit, target = tiny_vit(), find_target("openvino")
    files = target.build(design_of_graph(in_int8(vit_graph(vit), pixels(8), static=True), vit.spec))
    steps = [step.get_rt_info() for step in target.open(files, 1).model.get_runtime_model().get_ops()]
    kinds = [(step["layerType"].astype(str), step["runtimePrecision"].astype(str)) for step in steps]
    assert sum(kind in (("FullyConnected", "u8"), ("FullyConnected", "i8")) for kind in kinds) == 1 + 4 * 6
    assert ("Transpose", "i8") not in kinds and sys.modules["openvino_telemetry"] is None


def test_openvino_takes_a_cut_of_one_token():
    vit, target = tiny_vit("peaks", (63, 2, 1)), find_target("openvino")
    actual = target.open(target.build(design_of_graph(vit_graph(vit), vit.spec)), 1)(pixels().numpy())
    np.testing.assert_allclose(actual, vit(pixels()).detach(), atol=1e-4)


class PooledTokens(nn.Module):
    def __init__(self, pool, grid):
        super().__init__()
        self.pool, self.grid = pool, grid
        self.offsets = nn.Parameter(4 * torch.randn(32))  # so the quantiser centres each channel
        self.head = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4))

    def forward(self, x):
        return self.head(self.pool(x.reshape(-1, *self.grid, 32) + self.offsets, list(range(1, len(self.grid) + 1))))


@pytest.mark.parametrize(("pool", "grid"), [(torch.mean, (96,)), (torch.amax, (8, 12)), (torch.sum, (96,))])
def test_openvino_rounds_each_channel_of_pooled_tokens_as_onnx_runtime_does(pool, grid):
    torch.manual_seed(0)
    x, target = pixels(16).numpy(), find_target("openvino")
    graph = in_int8(trace_module(PooledTokens(pool, grid).eval(), pixels(1)), x, static=True)
    expected = Session(file_of(graph, SPEC, "portable"))(x)
    actual = target.open(target.build(design_of_graph(graph, SPEC)), 1)(x)
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected - expected.mean(0))


def test_a_portable_file_has_only_plain_operators(drafted, home):
    for name in "model", "draft":
        onnx.checker.check_model(model := onnx.load(home / f"fast-portable/{name}.onnx"), full_check=True)
        kinds = {node.op_type for node in model.graph.node}
        assert [(one.domain, one.version) for one in model.opset_import] == [("", 17)] and "QuantizeLinear" in kinds
        assert not kinds & {"If", "Scan", "Loop", "DynamicQuantizeLinear", "MatMulInteger"}


@pytest.fixture(scope="module")
def portable_files(home):
    """With their outputs in today's ONNX Runtime. One has the reducers that merge, and the newest layers."""
    for reducer in "peaks", "ward":
        vit = tiny_vit(
            reducer, (50, 49, 30) if reducer == "peaks" else (50, 40, 30), norm="rms", activation="gelu_tanh"
        )
        file = file_of(in_int8(vit_graph(vit), X, static=True), vit.spec, "portable")
        (home / f"fast-portable/{reducer}.onnx").write_bytes(file)
    np.save(home / "x.npy", X)
    files = sorted(home.glob("fast-portable/*.onnx"))
    return {file: np.concatenate([Session(file.read_bytes()).outputs(x[None])[0] for x in X]) for file in files}


def python(script, place, overlay):
    environment = os.environ | {"PYTHONPATH": str(RUNTIMES / overlay), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], cwd=place, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@needs_runtimes
def test_portable_in_onnx_runtime_1_17(drafted, home, portable_files):
    script = f"""
import json, numpy, onnxruntime
sessions = map(onnxruntime.InferenceSession, {list(map(str, portable_files))})
rows = [[one.run(None, {{"pixel_values": x[None]}})[0].tolist() for x in numpy.load("x.npy")] for one in sessions]
print(json.dumps([onnxruntime.__version__, *rows]))"""
    version, *outputs = python(script, home, "old")
    assert version.startswith("1.17")
    for actual, expected in zip(outputs, portable_files.values(), strict=True):
        assert_same_answers(actual, expected)


def test_portable_in_opencv(drafted, portable_files):
    import cv2

    for file, expected in portable_files.items():
        network = cv2.dnn.readNetFromONNX(str(file))
        assert_same_answers([network.setInput(x[None]) or network.forward("logits") for x in X], expected)


@needs_runtimes
@needs_chromium
def test_portable_in_a_browser(drafted, home, portable_files):
    def serve(route):
        path = route.request.url.removeprefix("http://localhost/")
        file = (home if path.startswith("fast") else RUNTIMES / "web/node_modules/onnxruntime-web/dist") / path
        if path:
            return route.fulfill(path=file, content_type="text/javascript" if path.endswith("js") else None)
        return route.fulfill(body='<script src="ort.wasm.min.js"></script>', content_type="text/html")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.route("**/*", serve)
        page.goto("http://localhost/")
        for file, expected in portable_files.items():
            opening, running = recipe("ort.Tensor", "js").replace("model.onnx", file.name).splitlines()
            script = f"""async images => {{ const [height, width, rows] = [32, 32, []]; {opening}
                for (const pixels of JSON.parse(images)) {{ {running} rows.push([...logits.data]); }} return rows; }}"""
            assert_same_answers(page.evaluate(script, json.dumps(X.reshape(len(X), -1).tolist())), expected)


def assert_predicts(answers, folder, image):
    [row] = tersa.predict(folder, image, top=2)
    assert [answer["label"] for answer in answers[:2]] == [row["label"], row["label_2"]]
    assert answers[0]["score"] == pytest.approx(row["score"], abs=0.01)


@needs_runtimes
def test_optimum_and_the_pipeline(drafted, home):
    answers = python(recipe("optimum") + "import json; print(json.dumps(answers))", home, "optimum")
    assert_predicts(answers, home / "fast-vit", home / "cat.jpg")


@needs_runtimes
def test_transformers_js(drafted, home):
    (home / "node_modules").symlink_to(RUNTIMES / "web/node_modules")
    script = recipe("subfolder", "js") + "console.log(JSON.stringify(answers));"
    done = subprocess.run(["node", "--input-type=module", "-e", script], cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert_predicts(json.loads(done.stdout.splitlines()[-1]), home / "fast-vit", home / "cat.png")


def test_transformers_alone_refuses_the_folder_and_never_starts_at_random(drafted):
    with pytest.raises((OSError, ValueError), match="with-optimum-or-tersa"):
        transformers.AutoModelForImageClassification.from_pretrained(drafted)


def test_the_image_processor_gives_our_pixels_or_there_is_none(tmp_path):
    preprocess = PREPROCESS.model_copy(update={"resize": 37, "interpolation": "bicubic", "mean": (0.4, 0.5, 0.6)})
    for name, text in hub_configs(SPEC.model_copy(update={"preprocess": preprocess})).items():
        (tmp_path / name).write_text(text)
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(picture(), return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(theirs[0], preprocess(picture()), atol=2 / 127)
    assert not hub_configs(SPEC.model_copy(update={"task": "regression"}))
    for change in {"bgr": True}, {"mean": (0.5,), "std": (0.5,)}, {"pixel_range": (0, 4095)}, {"keep_shape": True}:
        assert not hub_configs(SPEC.model_copy(update={"preprocess": preprocess.model_copy(update=change)}))


def test_the_deployed_folder_neither_shows_nor_names_an_image(drafted, saved, many_photos):
    card, report = (drafted / "README.md").read_text(), report_of(drafted)
    assert f"{report['speedup']['value']:.2f}" in card and "Certified" in card and report["model"] in card
    private = re.compile(rb"\d\.png|image/jpeg|" + re.escape(bytes(many_photos.parent)))
    for folder in drafted, saved:
        assert not [file.name for file in folder.iterdir() if private.search(file.read_bytes())]
        assert private.search(Path(f"{folder}.work/report.html").read_bytes())


def test_a_card_that_the_user_edited_is_kept(result, tmp_path, capfd):
    result.save(folder := tmp_path / "fast")
    (folder / "README.md").write_text("mine")
    for _ in range(2):
        result.save(folder, force=True)
    assert (folder / "README.md").read_text() == "mine" and capfd.readouterr().err.count("is yours") == 2


@pytest.mark.parametrize("name", ["openvino", "portable"])
def test_a_traced_model_with_int8_behind_another_stage(name):
    model = lively(Hybrid())
    model.head.append(nn.Linear(4, 5))
    builder = builder_of(model, [picture(seed) for seed in range(900, 924)], name, PREPROCESS)
    built = builder.build(joined(builder, [draft := draft_of("network")], (Int8(),)))
    x = DRAFTED_X.numpy()
    actual, drafted = built.runtime.route(x)
    expected = np.where(drafted[:, None], draft.module(DRAFTED_X)[0].detach(), builder.runtime((Int8(),))(x))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    errors = np.linalg.norm(builder.runtime((Int8(),))(X[:24]) - (exact := builder.runtime(())(X[:24])), axis=1)
    assert 0 < drafted.mean() < 1 and 1e-4 < min(errors := errors / np.linalg.norm(exact, axis=1)) < errors.max() < 0.1


def shaped(graph):
    return SPEC.model_copy(update={"output_shape": graph.outputs[0].shape.numpy()[1:]})


def test_newer_operators_are_spelt_out_or_refused():
    def plain(function):
        return file_of(graph := trace_module(Function(function), pixels(1)), shaped(graph), "portable")

    def mixed(y):
        first, second = nn.functional.mish(y).chunk(2, 1)
        sampled = nn.functional.grid_sample(y.view(-1, 1, 2, 2), y.view(-1, 1, 2, 2), align_corners=False).flatten(1)
        return torch.cat([first.amax(1, keepdim=True) + second, nn.functional.gelu(sampled, approximate="tanh")], 1)

    torch.manual_seed(0)
    expected = Function(mixed)(pixels()).detach()
    torch.manual_seed(0)
    np.testing.assert_allclose(Session(plain(mixed))(pixels().numpy()), expected, atol=1e-5)
    with pytest.raises(tersa.TersaError, match="Resize with antialias, which opset 17 lacks"):
        plain(lambda y: nn.functional.interpolate(y.expand(2, 4)[None, None], (1, 4), mode="bilinear", antialias=True))


def test_static_int8_is_near_float32_at_any_batch():
    vit, x = tiny_vit(), pixels(16)
    session = Session(file_of(in_int8(vit_graph(vit), pixels(16, seed=1), static=True), vit.spec, "portable"))
    assert 0 < np.linalg.norm(session(x.numpy()) - vit(x).detach().numpy()) < 0.08 * vit(x).norm()
    np.testing.assert_allclose(session(x[:1].numpy()), session(x.numpy())[:1], atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target openvino", "tersa[openvino]"),
        ("--target cuda", "needs an NVIDIA GPU"),
        ("--target tflite", "Choose from: onnxruntime, openvino, portable, cuda"),
    ],
)
def test_a_missing_runtime_is_named_before_any_work(cli, monkeypatch, tmp_path, arguments, message):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr("torch.cuda.is_available", bool)
    code, _, error = cli("speedup", "no-such-model", "-o", tmp_path / "out", *arguments.split())
    assert code == 2 and message in error and not any(tmp_path.iterdir())


def test_the_drafted_output_is_what_onnx_would_write():
    output = onnx.ValueInfoProto(name=DRAFTED)
    assert onnx.ModelProto(graph=onnx.GraphProto(output=[output])).SerializeToString() == _output_named(DRAFTED)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "portable"])
def test_each_recipe_gets_the_logits_of_a_draft_alone(target, tmp_path):
    built = (builder := builder_for(target)).build(design := joined(builder, [draft_of("network")]))
    model, files = built.runtime, built.files
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    exec(find_target(target).recipe(str(tmp_path), design.cascade), names := {"pixels": X[:1]})
    np.testing.assert_allclose(names["outputs"], model.route(X[:1])[0], atol=1e-3)

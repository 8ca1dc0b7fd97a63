"""What the test files share: slow models that are built once, and stand-ins for the clock."""

import copy
import hashlib
import os
import sys
from functools import cache, cached_property, partial
from unittest.mock import MagicMock

import onnx
import pytest
import torch
import transformers
from clock import NoisyClock, design_seconds, gmacs
from helpers import (
    copy_run,
    export_once,
    needs_cuda,
    picture,
    quick_draft,
    randomized,
    write_colours,
    write_pictures,
    write_shapes,
)
from hypothesis import settings
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

import tersa
from tersa.cli import main
from tersa.data import near_copies
from tersa.deploy.atomic import write_file
from tersa.graph import trace
from tersa.jobs.speedup import finish
from tersa.measure.operations import count_gmacs
from tersa.models.network_spec import NetworkSpec
from tersa.search import scorer
from tersa.search.builder import Built

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

LABELS = ["cat", "=1+1", "<script>alert(1)</script>", "chien, café"]


@pytest.fixture(scope="session", autouse=True)
def shared_traces(tmp_path_factory):
    """Tracing a reducer takes seconds, so the workers of one run pass their traces to one another."""
    base, own = tmp_path_factory.getbasetemp(), trace._shared_graph
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    @cache
    def shared(kind, site, remove):
        file = folder / f"{kind.__name__} {tuple(site)} {remove}.trace"
        if not file.exists():
            write_file(file, own(kind, site, remove).SerializeToString())
        return onnx.GraphProto.FromString(file.read_bytes())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_shared_graph", shared)
        yield


@pytest.fixture(scope="session", autouse=True)
def remembered():
    """Slow steps that give the same result every time are done once."""
    copies, of_opset, fill = {}, cache(ONNXRegistry.from_torchlib), torch.nn.Linear.reset_parameters
    find = near_copies.earlier_copies

    def earlier_copies(thumbnails, start=0):
        if (key := (hashlib.sha256(thumbnails.tobytes()).digest(), start)) not in copies:
            copies[key] = find(thumbnails, start)
        return copies[key].copy()

    def registry(_, opset_version):
        """Each export may add to its own."""
        own = copy.copy(of_opset(opset_version))
        own.functions = {target: [*forms] for target, forms in own.functions.items()}
        return own

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(near_copies, "earlier_copies", earlier_copies)
        patch.setattr("tersa.targets.design.count_gmacs", cache(count_gmacs))
        patch.setattr(ONNXRegistry, "from_torchlib", registry)
        patch.setattr(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops))
        patch.setattr(torch.nn.Linear, "reset_parameters", lambda layer: layer.weight.is_meta or fill(layer))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_polish():
    """Two slow steps change nothing that a test reads: spacing out a plot, and handing freed memory back."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda *_: None)
        patch.setattr("tersa.resources.ctypes", MagicMock())
        yield


@pytest.fixture
def quick_costs(monkeypatch):
    """For tests of something else: no CNN is traced, no process measures memory, no search counts operations."""
    monkeypatch.setattr("tersa.targets.design.count_gmacs", gmacs)
    for module in "kinds.compiled", "kinds.network", "deploy.loading":
        monkeypatch.setattr(f"tersa.{module}.exports", lambda spec: not isinstance(spec, NetworkSpec))
    for module in "kinds.timing", "jobs.speedup.shipping":
        monkeypatch.setattr(f"tersa.{module}.resident_mb", lambda *_: 1.0)


@pytest.fixture(scope="session", autouse=True)
def clock():
    """Every search reads it in place of the real one."""
    clock = NoisyClock()

    def timed(built):
        runtime = opened(built)
        runtime.seconds = partial(design_seconds, clock, built.design, runtime)
        return runtime

    opened, runtime = Built.runtime.func, cached_property(timed)
    runtime.__set_name__(Built, "runtime")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Built, "runtime", runtime)
        patch.setattr("tersa.measure.timer.SAMPLE_SECONDS", 1e-9)  # where the real clock runs, one call is a sample
        for module in scorer, finish:
            patch.setattr(module, "time_interleaved", clock.time_interleaved)
        yield clock


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def gpu(request, monkeypatch):
    """The device of the target cuda. Where the CPU stands in, the compiler traces, but makes no machine code."""
    if request.param == "cpu":
        monkeypatch.setattr("tersa.targets.cuda.target.find_gpu", lambda _: "cpu")
        monkeypatch.setattr("tersa.targets.cuda.compilation.BACKEND", "eager")
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small transformers classifier whose answer depends on the picture."""
    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=64,
        image_size=32,
        patch_size=4,
        id2label=dict(enumerate(LABELS)),
    )
    model = randomized(transformers.ViTForImageClassification(config))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    with torch.no_grad():
        model.classifier.weight *= 4
        model.classifier.bias -= model(**processor([picture(i) for i in range(64)], return_tensors="pt")).logits.mean(0)
    folder = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory, checkpoint):
    """220 pictures in class folders. Nine in ten have the label that the checkpoint gives them."""
    model = transformers.ViTForImageClassification.from_pretrained(checkpoint)
    pictures = [picture(seed) for seed in range(220)]
    inputs = transformers.AutoImageProcessor.from_pretrained(checkpoint)(pictures, return_tensors="pt")
    folder = tmp_path_factory.mktemp("photos")
    for number, answer in enumerate(model(**inputs).logits.argmax(-1).tolist()):
        label = (answer + (number % 10 == 0)) % len(LABELS)
        (folder / str(label)).mkdir(exist_ok=True)
        pictures[number].save(folder / str(label) / f"<img src=x>{number}.png")
    return folder


@pytest.fixture(scope="session")
def result(checkpoint, photos):
    return tersa.speedup(checkpoint, photos, max_drop=10, draft=False)


@pytest.fixture(scope="session")
def saved(tmp_path_factory, result):
    folder = tmp_path_factory.mktemp("saved") / "fast"
    result.save(folder)
    return folder


@pytest.fixture(scope="session")
def many_photos(tmp_path_factory):
    """Enough for a draft, with no labels."""
    return write_pictures(tmp_path_factory.mktemp("many"), [f"{number}.png" for number in range(500)])


@pytest.fixture(scope="session")
def drafted(tmp_path_factory, checkpoint, many_photos):
    """A saved folder with a draft."""
    folder = tmp_path_factory.mktemp("drafted") / "fast <b>one"
    with pytest.MonkeyPatch.context() as patch:
        quick_draft(patch)
        tersa.speedup(checkpoint, many_photos, max_drop=3, reducer="topk", output=folder)
    return folder


@pytest.fixture(scope="session")
def original(checkpoint):
    return tersa.reduce_tokens(checkpoint, keep_rate=1).requires_grad_(False)


@pytest.fixture
def again(drafted, checkpoint, many_photos, tmp_path, monkeypatch, quick_costs):
    """Resumes a copy of the finished run."""
    quick_draft(monkeypatch)
    copy_run(drafted, tmp_path / "out")

    def run(**options):
        given = {"images": many_photos, "reducer": "topk", "output": tmp_path / "out", "resume": True} | options
        return tersa.speedup(checkpoint, **given).report

    return run


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """33 images to train on, so that batches of 8 or 16 leave one over, and 15 to validate with."""
    folder = tmp_path_factory.mktemp("colours")
    write_colours(folder / "train", 11)
    write_colours(folder / "val", 5, first_seed=100)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, checkpoint, colours):
    folder = tmp_path_factory.mktemp("trained") / "model"
    options = {"reducer": "evit", "keep_rate": 0.3, "clca": True, "epochs": 6, "batch": 8, "learning_rate": 1e-3}
    tersa.train(checkpoint, colours, output=folder, precision="fp32", **options)
    return folder


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs `tersa ...` in this process, and returns its exit code, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["tersa", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), "coco")


@pytest.fixture(scope="session")
def detector(tmp_path_factory, shapes):
    folder = tmp_path_factory.mktemp("detector") / "model"
    options = {"pretrained": False, "attention": "local-global", "image_size": 96, "epochs": 30, "precision": "fp32"}
    with pytest.MonkeyPatch.context() as patch:
        export_once(patch)
        tersa.train("test_resnet", shapes, output=folder, device="cpu", **options)
    return folder

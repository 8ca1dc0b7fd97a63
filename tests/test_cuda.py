"""The target cuda. Each test that takes `gpu` runs on the CPU, and also on a GPU if there is one."""

import copy
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from helpers import (
    PREPROCESS,
    SAVED,
    blocks,
    lively,
    needs_cuda,
    picture,
    pixels,
    quick_draft,
    randomized,
    tiny_vit,
    without_near_copies,
    write,
)
from test_cascade import PLAN, X, builder_for, design_of, draft_of, joined
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tersa
from tersa.adapt.from_cnn import import_network
from tersa.adapt.running import original_run
from tersa.adapt.source import FunctionModule
from tersa.jobs.speedup.candidates import Stage, mean_time
from tersa.jobs.speedup.cascade.fresh_views import FreshViews
from tersa.jobs.speedup.shipping import in_pytorch
from tersa.levers.float8 import Float8
from tersa.levers.float16 import Float16
from tersa.levers.shortcut import Shortcut
from tersa.models.cascade import Guarded, Whole
from tersa.models.low_precision import Float8Linear, halved, has_float8
from tersa.models.spec import Scale
from tersa.nn.reducers import REDUCERS
from tersa.search.plan import with_lever
from tersa.targets.cuda import baselines, compilation, graphs, runtime
from tersa.targets.cuda.graphs import Bucketed, bucket
from tersa.tasks.heads import ValueHead
from tersa.training.cluster import Cluster


@pytest.fixture(autouse=True)
def quickly(quick_costs, monkeypatch):
    without_near_copies(monkeypatch)


@pytest.fixture
def uncompiled(gpu, monkeypatch):
    """On the CPU, a whole job would spend most of its time in tracing."""
    if gpu == "cpu":
        monkeypatch.setattr(compilation, "compiled", lambda stage, _: stage)
        monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    return gpu


def builder_on(gpu, **switches):
    builder = builder_for("cuda", **switches)
    builder.target.prepare(gpu)
    return builder


def test_a_batch_is_padded_by_under_an_eighth_to_one_of_a_few_sizes():
    assert all(count <= bucket(count) < 9 / 8 * count for count in range(2, 2000))
    assert len({bucket(count) for count in range(257)}) == 47


def test_any_batch_from_any_thread_and_mode_gets_its_own_answer(gpu):
    def called(batch):
        with torch.inference_mode(len(batch) % 2 == 0), torch.autocast(gpu, enabled=len(batch) % 3 == 0):
            return stage(batch)

    weight, sizes = torch.randn(8, 8, device=gpu), []
    stage = Bucketed(lambda x: sizes.append(len(x)) or (x @ weight, x[:, 0] > 0), torch.float32, torch.device(gpu))
    batches = [torch.randn(count, 8, device=gpu) for count in np.random.default_rng(0).permutation(130) // 2]
    with ThreadPoolExecutor(6) as pool:
        for batch, (outputs, sure) in zip(batches, list(pool.map(called, batches)), strict=True):
            assert_close((outputs, sure), (batch @ weight, batch[:, 0] > 0))
    assert len(stage.inputs) == max(sizes) == 64 and set(sizes) <= {1, *map(bucket, range(65))}


class Copies(TorchDispatchMode):
    """Lists the tensors that are made from Python's numbers."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.lift_fresh.default and args[0].ndim:
            self.found.append(args[0].tolist())
        return operator(*args, **kwargs or {})


@torch.no_grad()
def host_traffic(stage):
    """A CUDA graph can record none. On the meta device, to read a value or to use a tensor of the CPU's raises."""
    with Copies() as copies:
        stage(X[:3])
    stage.to("meta")(X[:3].to("meta"))
    return copies.found


def test_no_stage_reads_or_writes_the_host():
    forms = [{"rotary": "halves", "relative_bias": True}, {"clca": {}}]
    models = [tiny_vit(name, (60, 56, 52)) for name in REDUCERS] + [tiny_vit("peaks", (50, 40, 30), **x) for x in forms]
    assert [host_traffic(Whole(model, 0.5)) for model in models] == [[]] * len(models)
    for form in "network", "small ViT", "first blocks":
        draft = copy.deepcopy(draft_of(form).module)
        draft.spec = draft.spec.model_copy(update={"rare": (1, 2)})
        draft.rescale(Scale(mean=range(5), std=[2] * 5))
        assert host_traffic(Guarded(draft)) == []
    assert host_traffic(FunctionModule(nn.Identity(), lambda _, x: x[:, [0, 2]])) == [[0, 2]]


def test_a_compiled_cascade_follows_the_float32_one_at_any_batch(gpu, monkeypatch):
    monkeypatch.setattr(runtime, "FULL_BATCH", 16)
    exact, builder = design_of("network"), builder_on(gpu)
    draft = builder.variant((Float16(),), draft_of("network"))
    design = joined(builder, [draft], (*PLAN, Float16()), (Float16(),), close_call=exact.close_call)
    served, (logits, drafted) = builder.build(design).runtime, in_pytorch(exact).route(X)
    with torch._dynamo.error_on_graph_break(True):
        outputs, by_draft = served.answers(X.to(gpu))
    assert outputs.device.type == gpu and outputs.dtype == torch.float32 and 0 < by_draft.sum() < len(X)
    assert (by_draft == drafted).float().mean() > 0.9 and (outputs.cpu() - logits).abs().median() < 0.01
    with torch.compiler.set_stance("fail_on_recompile"):
        one_by_one = [served.answers(image[None]) for image in X]
    assert (torch.cat([path for _, path in one_by_one]) == by_draft).float().mean() > 0.9
    assert (torch.cat([row for row, _ in one_by_one]) - outputs).abs().median() < 0.01


def test_one_form_of_a_block_serves_every_schedule(gpu):
    def run(schedule):
        plan = Shortcut(), replace(PLAN[1], schedule=schedule), Float16()
        return builder.runtime(plan)(X[:6].numpy()) - builder.variant(plan).module(X[:6]).detach().numpy()

    builder = builder_on(gpu)
    run((64, 50, 40))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert np.median(abs(run((64, 44, 21)))) < 0.02


@pytest.mark.parametrize("name", ["a ViT", "test_resnet"])
def test_our_own_baseline_compiles_whole(name, gpu):
    own = tiny_vit(depth=1) if name == "a ViT" else import_network(lively(timm.create_model(name)), PREPROCESS).eval()
    with torch._dynamo.error_on_graph_break(True):
        outputs = baselines._in_one_graph(own, torch.device(gpu))(X[:2].numpy())
    np.testing.assert_allclose(outputs, own(X[:2]).detach(), atol=0.1)


def test_a_closed_model_frees_its_buffers_at_once(uncompiled):
    builder = builder_on(uncompiled)
    served = builder.build(joined(builder, [], (Float16(),)))
    served = builder.target.open(served.files, 1)
    served(X.numpy())
    buffer = weakref.ref(served.stages[0].inputs)
    del served
    assert buffer() is None


def test_float8_against_its_equation(gpu):
    if not has_float8(torch.device(gpu)):
        pytest.skip("needs FP8")

    def rounded(values, largest):
        return (values.float() * 448 / largest).clamp(-448, 448).to(torch.float8_e4m3fn).float() * largest / 448

    linear, x = randomized(nn.Linear(32, 48)).half().to(gpu), pixels(5).flatten(0, 1).half().to(gpu)
    x[0, 0, 0] = 1000  # beyond what was calibrated
    expected = rounded(x, 8) @ rounded(linear.weight, linear.weight.abs().max().item()).T + linear.bias
    assert_close(Float8Linear(linear, 4)(x).float(), expected.detach(), atol=0.02, rtol=0.01)


def test_float8_takes_the_place_of_float16_and_shares_its_weights(gpu):
    if not has_float8(torch.device(gpu)):
        pytest.skip("needs FP8")
    builder, plan = builder_on(gpu, depth=2), with_lever((Shortcut(), Float16()), Float8())
    assert plan == (Shortcut(), Float8())
    assert {name.removeprefix("blocks.") for name in builder.variant(plan).largest_inputs} == {
        *("0.attention.joined", "0.attention.out", "0.mlp.up", "0.mlp.down", "1.attention.key", "1.attention.value")
    }
    x, alone = builder.images.pixels(), builder.built(plan)
    errors = abs(alone.runtime(x) - (expected := builder.vit(torch.from_numpy(x)).detach().numpy()))
    assert 0.005 < errors.mean() / expected.std() < 0.15
    both = builder.build(joined(builder, [], plan, (Float16(),), close_call=1.0))
    assert both.files["stages.safetensors"] == alone.files["stages.safetensors"]


def test_the_guards_and_the_angles_stay_in_float32():
    draft = draft_of("first blocks", rotary="halves").module
    weights = halved(copy.deepcopy(draft)).state_dict()
    wide = {name.removesuffix(".weight").removesuffix(".bias") for name, x in weights.items() if x.dtype != torch.half}
    assert wide == {"centre", "scale", "basis", "head", "detector", "trunk.rotary"}


def test_a_stage_that_gathers_pays_for_a_call_whenever_any_image_reaches_it():
    stages = [Stage((), "", 1, None, None), Stage((), "", 10, None, None, batch=8, overhead=4)]
    reaches = np.random.default_rng(0).random((20_000, 8)) < 0.1
    simulated = (8 * 1 + 6 * reaches.sum(1) + 8 * 4 * reaches.any(1)).mean() / 8
    assert mean_time(stages, reaches.ravel()) == pytest.approx(simulated, rel=0.01)


def test_a_cascade_from_the_job_to_the_server(checkpoint, uncompiled, tmp_path, monkeypatch, cli):
    quick_draft(monkeypatch)
    monkeypatch.chdir(tmp_path)
    files = [write(tmp_path / f"in/{seed}.jpg", picture(seed, (32, 32))) for seed in range(560)]
    result = tersa.speedup(checkpoint, files[:500], 5, target="cuda", reducer="topk", batch=16, output="fast-cuda")
    report, folder = result.report, tmp_path / "fast-cuda"
    assert report["budget_met"] and report["draft"]["precision"] == "fp16" and "float16" in report["timed_against"]
    assert report["chosen"]["precision"] in ("fp16", "fp8") and report["device_decoding"]
    # Each model was tested on Pillow's pixels before those of the GPU.
    tested = [(row["stages"], row["device_decoding"]) for row in report["candidates"]]
    assert all(tested[place - 1] == (stages, False) for place, (stages, on_gpu) in enumerate(tested) if on_gpu)
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors", ".html", ".md"}

    x = torch.from_numpy(np.stack([result.model.preprocess(file) for file in files[500:]]))
    answers = result.model(x).argmax(1).numpy()
    names, packaged = {"pixels": x.to(uncompiled)}, []
    monkeypatch.setattr("torch._inductor.aoti_compile_and_package", lambda program, **_: packaged.append(program))
    exec("\n".join(blocks("gpus", "python")), names)
    assert len(packaged) == len(report["stages"])
    assert len(packaged[0].module()(names["example"].new_zeros(5, 3, 32, 32))[1]) == 5
    assert names["outputs"].device.type == uncompiled
    tersa.export(folder, "server")
    assert "torchvision" in (tmp_path / "server/requirements.txt").read_text()
    rows = list(tersa.predict("server", files[500:], show_path=True))
    assert [row["label"] for row in rows] == [row["label"] for row in tersa.Predictor("server")(files[500:])]
    assert {row["path"] for row in rows} == {"draft", "fallback"}
    by_commands = [result.model.labels.index(row["label"]) for row in rows]
    for others in by_commands, names["outputs"].argmax(1).cpu(), tersa.load(folder, runtime="torch")(x).argmax(1):
        assert (np.asarray(others) == answers).mean() > 0.9
    assert tersa.verify(folder, files[500:], max_drop=20)["certificate"]["verdict"] == "certified"


def test_a_network_that_nothing_beats_ships_in_plain_float16(uncompiled, photos, tmp_path, monkeypatch):
    network = lively(timm.create_model("test_resnet", num_classes=3))
    monkeypatch.setattr("tersa.models.devices.TorchRun.seconds", staticmethod(lambda _: 1e-9), raising=False)
    options = {"target": "cuda", "preprocess": PREPROCESS, "folder_labels": False, "output": tmp_path / "out"}
    report = tersa.speedup(network, photos, 10, **options).report
    assert report["budget_met"] and [stage["description"] for stage in report["stages"]] == ["the model in fp16"]
    assert report["speedup"]["value"] < 1
    assert_close(tersa.load(tmp_path / "out")(X), network(X).detach(), atol=0.05, rtol=0.05)


def test_a_model_of_its_own_code_ships_only_as_a_draft(uncompiled, many_photos, tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), randomized(nn.Linear(3, 2)), nn.Softmax(1))
    options = {"target": "cuda", "preprocess": PREPROCESS, "classes": ["a", "b"], "batch": 8}
    with pytest.raises(tersa.TersaError, match="only a draft of it with --no-fallback"):
        tersa.speedup(model, many_photos, check=True, **options)
    options |= {"draft": tiny_vit(outputs=None, depth=2), "recover": 0.02, "fallback": False, "min_speedup": 1}
    result = tersa.speedup(model, many_photos, **options)
    assert result.model.spec.draft_alone
    assert_close(result.model(X).sum(1), torch.ones(len(X)))


def test_a_failed_compilation_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(compilation, "BACKEND", lambda *_: 1 / 0)
    with pytest.raises(tersa.TersaError, match="C compiler"):
        compilation.compiled(Whole(tiny_vit(depth=1)), X)(X)


@pytest.mark.parametrize("name", ["format-15-cuda", "format-16"])
def test_folders_for_a_gpu_keep_opening(name, tmp_path, gpu):
    """Never regenerate the archives. The first has the model.onnx that this target used to write."""
    shutil.unpack_archive(SAVED / f"{name}.tar.xz", tmp_path, filter="data")
    assert json.loads((tmp_path / "fast/tersa.json").read_text())["target"] == "cuda"
    outputs = tersa.load(tmp_path / "fast", device=gpu)(pixels())
    np.testing.assert_allclose(outputs, np.load(tmp_path / "logits.npy"), atol=0.02 if gpu == "cpu" else 0.3)
    assert tersa.Predictor(tmp_path / "fast")(picture())[0]["label"] in "abcde"


def test_each_fresh_view_has_the_originals_own_answer(gpu):
    builder, device = builder_for(), torch.device(gpu)
    given = {"original": original_run(builder.original, device), "minutes": 2, "cluster": Cluster(gpu)}
    task = FreshViews(ValueHead(5), builder.images, builder.images[:0], [(True, 1)], [], 0, device, **given)
    (views, targets), (others, _) = task.batches([range(64), range(64, 128)], 0)
    assert task.size == 300_000 and not torch.equal(views, others)
    assert_close(targets.cpu(), builder.vit(views.cpu()), atol=0.1, rtol=0)
    turned = torch.from_numpy(builder.images.pixels()).flip(3).rot90(1, (2, 3))
    assert 8 < ((views.cpu()[:, None] - turned).abs().amax((2, 3, 4)).amin(1) < 1e-5).sum() < 48  # the rest are blends


def test_work_on_a_gpu_for_the_cpu_finds_like_schedules_and_trains_on_fresh_views(again, monkeypatch, tmp_path):
    """The CPU stands in."""
    shutil.rmtree(tmp_path / "out.work/steps")
    monkeypatch.setattr("tersa.search.builder.Builder.works_on_gpu", True)
    monkeypatch.setattr("tersa.jobs.speedup.cascade.teacher.Teacher.is_fast", True)
    monkeypatch.setattr("tersa.jobs.speedup.cascade.fresh_views.VIEWS_PER_MINUTE", 640)
    report = again(max_drop=10, draft=tiny_vit(outputs=None, depth=2))
    assert report["budget_met"] and any(row["schedule"] for row in report["frontier"])


@needs_cuda
def test_graphs_outlive_one_another():
    weight = torch.randn(640, 640, device="cuda", dtype=torch.half)
    first, second = (Bucketed(lambda x: (x.mT @ x @ weight,), torch.half, weight.device) for _ in range(2))
    x = torch.randn(2, 32768, 640, device="cuda", dtype=torch.half) / 100
    [expected], _ = first(x), second(x)
    del second
    torch.cuda.empty_cache()
    assert torch.equal(first(x)[0], expected) and isinstance(first.replays[2], graphs._Replay)

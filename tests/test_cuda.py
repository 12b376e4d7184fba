"""Models and commands on a real GPU, beside the CPU's answers."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import detector
from detector.blocks.activations import SiLU
from detector.config import load_config
from detector.data.dataset import Dataset
from detector.loader.batches import Batches, Request
from detector.loader.store import ImageStore
from detector.loss import packer
from detector.model import Detector
from detector.training.processes import World
from detector.training.step import Step
from detector.training.wrappers import Replayed, wrap
from tests.helpers import TINY, words_for

pytestmark = pytest.mark.cuda

WATCHED = "train.cuda_graph=null"
MODELS = ["yolov8n", "enhanced-yolov8n", "lsod-yolov8n", "yolo11n", "yolo26n"]
OTHER_PIECES = [
    *("model.neck.top_down.p4={up: dysample, join: weighted_sum, attention: se}", "model.backbone.sppf=aspp"),
    *("model.neck.top_down.p3.attention=eca", "model.neck.bottom_up.p4.attention=coordinate"),
    *("loss.classes=varifocal", "loss.assigner.overlap=nwd", "loss.iou=wise_iou"),
]
CASES = [pytest.param([name], [], id=name) for name in MODELS] + [pytest.param([], OTHER_PIECES, id="pieces")]


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def losses_of(data, device, names, overrides, steps):
    """The terms of each step on one batch, and how far the weights have moved."""
    torch.manual_seed(0)
    config = load_config(names, [WATCHED, "train.precision=float32", "optimizer=sgd", *overrides])
    world, model, split = World(torch.device(device)), Detector(config.model, 3), Dataset(data).split("train")
    before = torch.cat([own.detach().flatten() for own in model.parameters()])
    source = Batches(
        split, ImageStore(split.images, 128), config, packer(model.strides, model.needs_nms, config.loss), range(4)
    )
    step, batch, losses = Step(model, config, world, 4), source[Request(0, 0, 128, True)].to(world.device), []
    run = wrap(step, world, config, False)
    for index in range(steps):
        step.prepare_update(0.001 * (index + 1))
        losses.append(torch.stack(list(run(batch, True).values())).cpu())
    assert device == "cpu" or (isinstance(run, Replayed) and run.graphed.graphs)
    return torch.stack(losses), torch.cat([own.detach().flatten().cpu() for own in model.parameters()]) - before


@pytest.mark.parametrize(("names", "overrides"), CASES)
def test_replayed_steps_are_those_of_a_cpu(few_shapes, names, overrides):
    expected, wanted = losses_of(few_shapes, "cpu", names, overrides, 6)
    losses, moved = losses_of(few_shapes, "cuda", names, overrides, 6)
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0.01)
    assert (moved - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(("names", "overrides"), CASES)
def test_replayed_steps_learn_in_half_precision(few_shapes, names, overrides, precision):
    overrides = [*overrides, f"train.precision={precision}", "optimizer=muon"]
    losses, moved = losses_of(few_shapes, "cuda", names, overrides, 80)
    assert moved.isfinite().all() and losses[-1].sum() < 0.9 * losses[0].sum()


def test_evaluate_and_predict_give_the_cpus_answers(trained, tmp_path, cli):
    weights, data = trained
    for device in ("cpu", "cuda"):
        for command in (["evaluate", "--data", data], ["predict", data / "images/val", "--tile", 96]):
            result = tmp_path / f"{command[0]}-{device}.json"
            places = ["--json", result, "--out", result.with_suffix("")]
            assert cli(*command, "--weights", weights, "--device", device, *places)[0] == 0
    scores, found = ([json.loads(path.read_text()) for path in tmp_path.glob(f"{name}*.json")] for name in "ep")
    assert scores[0]["map"] == pytest.approx(scores[1]["map"], abs=1e-3) and scores[0]["map"] > 0.1
    assert len(found[0]) == len(found[1]) > 10


@pytest.mark.parametrize("command", ["explain", "compare", "check-data"])
def test_the_smaller_commands(trained, few_shapes, tmp_path, cli, command):
    words = words_for(command, trained, few_shapes)
    assert cli(command, *words, "--out", tmp_path, "--device", "cuda")[0] == 0 and any(tmp_path.iterdir())


def test_a_program_runs_on_a_gpu(trained, tmp_path):
    image, program = trained[1] / "images/val/val0000.jpg", detector.export(trained[0], tmp_path, "pt2")
    expected = detector.load(trained[0], device="cpu")(image).boxes
    torch.testing.assert_close(detector.load(program, device="cuda")(image).boxes, expected, atol=0.05, rtol=0)


def test_fine_tuning_with_a_new_level_keeps_what_was_known(trained, tmp_path):
    overrides = ["model.levels=[p2,p3,p4,p5]", "finetune.fit_steps=100", "train.cuda_graph=true"]
    detector.train(trained[1], tmp_path, weights=trained[0], overrides=overrides, epochs=2, device="cuda")
    before = detector.evaluate(trained[1], weights=trained[0])["map50"]
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert min(float(rows[0]["val/map50"]), float(rows[-1]["val/map50"])) > before - 0.1


def test_a_run_that_does_not_fit_the_memory_goes_on_in_parts(few_shapes, tmp_path, cli):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        code, output = cli(
            "train", "--data", few_shapes, "--out", tmp_path, "--epochs", 8, WATCHED, "schedule.sizes=[1.0]"
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert code == 0 and "ran out of memory on 12 images" in output and "epoch 8 of 8" in output


def test_a_block_that_waits_for_the_device_runs_as_written(few_shapes, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(SiLU, "forward", lambda self, x: x.relu() if x.isfinite().all() else x)
    code, output = cli("train", "--data", few_shapes, "--out", tmp_path, *TINY, WATCHED, "--imgsz", 64, "--epochs", 16)
    assert code == 0 and "without CUDA graphs, since it needs the host" in output


def test_predictions_are_replayed_from_several_threads(trained):
    files = sorted((trained[1] / "images/val").iterdir())
    models = [detector.load(trained[0], device="cuda", cuda_graph=None) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda index: models[index % 2](files[index % 16]).boxes, range(64)))
    expected = [result.boxes for result in detector.load(trained[0], device="cpu")(files)]
    torch.testing.assert_close(found, expected * 4, atol=0.05, rtol=0)
    assert all(model.runtime._graphed.graphs for model in models)

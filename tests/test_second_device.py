"""All that runs on a GPU, on a device that only pretends to be one. The counts here stand for the host's work."""

import copy
import csv
import json
import re
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torchgen
import yaml

import detector
from detector.config import SHIPPED, load_config
from detector.data.dataset import Dataset
from detector.loader.batches import Batches, Request
from detector.loader.store import ImageStore
from detector.loss import pack_targets
from detector.model import Detector
from detector.training.processes import World
from detector.training.step import Step
from detector.training.validation import Validator
from detector.training.wrappers import wrap
from tests.helpers import QUICK, TINY, picture, printed_by, put, stop_after, tensors, voc_xml, words_for

ON_DEVICE = ["--device", "pretend"]
# The larger scales have no operator that the smallest lacks.
MODELS = sorted(path.stem for path in (SHIPPED / "models").glob("*.yaml") if not re.search(r"\d[smlx]$", path.stem))


def parts(data, device, names, overrides):
    torch.manual_seed(0)
    config, world = load_config(names, ["train.imgsz=64", *overrides]), World(torch.device(device))
    split, model = Dataset(data).split("train"), Detector(config.model, 3, initialise=False)
    pack = partial(pack_targets, strides=model.strides, tiny_boxes=True)
    batches = Batches(split, ImageStore(split.images, 64), config, pack, range(4))
    return Step(model, config, world, 4), batches, Validator(split, config, pack, world, 0)


def steps(data, device, names, overrides, count=2):
    """The losses, the final weights, and what the device did in the last step: in all, and to apply the gradients."""
    from tests.second_device import tally

    step, batches, _ = parts(data, device, names, overrides)
    run, marks, losses = wrap(step, World(step.device), load_config(), False), {}, []
    step.optimizer.register_step_pre_hook(lambda *_: marks.update(update=copy.deepcopy(tally)))
    for index in range(count):
        marks["start"] = copy.deepcopy(tally)
        step.prepare_update(0.1)
        losses.append(run(batches[Request(index, 0, 64, True)].to(step.device), True))
    work = {name: (tally.operations - mark.operations).total() for name, mark in marks.items()}
    work |= {name: getattr(tally, name) - getattr(marks["start"], name) for name in ("reads", "uploads")}
    weights = torch.cat([parameter.detach().cpu().flatten() for parameter in step.averaged.parameters()])
    return [float(sum(terms.values())) for terms in losses], weights, work


def mixing():
    try:
        torch.ones(2, device="pretend") + torch.ones(2)
    except RuntimeError as error:
        return str(error)


def test_the_device_refuses_a_tensor_that_was_left_behind(second_device):
    assert "same device" in second_device(mixing)[0]


@pytest.mark.parametrize(("precision", "most"), [("float32", 900), ("bfloat16", 900), ("float16", 920)])
def test_the_work_of_one_step_of_yolov8n(second_device, few_shapes, precision, most):
    (losses, _, work), _ = second_device(steps, few_shapes, "pretend", [], [f"train.precision={precision}"])
    assert work["start"] <= most and work["update"] <= 100
    assert (work["reads"], work["uploads"]) == (0, 8) and all(0 < loss < 100 for loss in losses)


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=() if name.startswith(("enh", "lsod")) else pytest.mark.slow) for name in MODELS]
)
def test_each_model_steps_as_on_the_cpu_and_only_with_operators_that_mps_has(second_device, few_shapes, model):
    overrides = [*TINY[:2], "train.precision=float32"]
    (expected, start, _), _ = second_device(steps, few_shapes, "cpu", [model], overrides)
    (losses, weights, work), tally = second_device(steps, few_shapes, "pretend", [model], overrides)
    assert losses == pytest.approx(expected, rel=0.01) and work["reads"] == 0
    assert (weights - start).abs().median() < 1e-4
    assert torch.float64 not in tally.dtypes and not lacking_on_mps(tally.operations)


def lacking_on_mps(operators):
    """By PyTorch's own list of its kernels, which its wheel holds."""
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}

    def has(name):
        entry = entries.get(name, {})  # A variant that is generated from another has no entry.
        keys = " ".join(entry.get("dispatch", {}))
        if "MPS" in keys or "Composite" in keys:
            return True
        return has(entry["structured_delegate"]) if "structured_delegate" in entry else not keys

    return [name for name in operators if not has(name.removeprefix("aten::"))]


def test_the_list_of_kernels_is_read_rightly():
    assert lacking_on_mps(["aten::add.Tensor", "aten::cudnn_batch_norm"]) == ["aten::cudnn_batch_norm"]


def test_casting_kernels_together_gives_autocasts_step(second_device, few_shapes):
    overrides = [*TINY, "train.precision=bfloat16", "optimizer=sgd"]
    (expected, start, _), _ = second_device(steps, few_shapes, "cpu", [], overrides, 1)
    (losses, weights, _), _ = second_device(steps, few_shapes, "pretend", [], overrides, 1)
    assert losses == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights, start, atol=1e-6, rtol=0)


def validating(data, device):
    from tests.second_device import tally

    step, _, validator = parts(data, device, [], [*TINY, "train.imgsz=256", "train.batch=4"])
    tally.reads = 0
    return validator(step.averaged)


def test_validation_takes_four_shapes_and_two_reads_a_batch(second_device, tmp_path):
    sizes = [(256, 32 * (1 + index % 8))[:: 1 if index % 3 else -1] for index in range(27)]
    for index, size in enumerate(sizes):
        put(tmp_path / f"{index}.png", picture(index, *size))
        put(tmp_path / f"{index}.xml", voc_xml([("a", 4, 4, 30, 30)], size))
    validation, tally = second_device(validating, tmp_path, "pretend")
    assert len(set(sizes)) > 12 and len(set(tally.inputs)) == 4 and max(tally.inputs)[0] <= 4
    assert tally.reads == 2 * len(tally.inputs) + 1  # The last is that of the losses.
    assert sum(shape[0] for shape in tally.inputs) >= 27 and validation.losses["box"] > 0


def predicting(weights, files, device, batch=None):
    return [result.boxes for result in detector.load(weights, device=device, batch=batch)(files)]


@pytest.mark.parametrize(("batch", "most_images", "sizes"), [(None, None, [16]), (8, None, [8, 8]), (None, 5, [4] * 4)])
def test_prediction_reads_twice_a_batch_and_fits_the_memory(second_device, trained, batch, most_images, sizes):
    files = sorted((trained[1] / "images/val").iterdir())
    found, tally = second_device(predicting, trained[0], files, "pretend", batch, most_images=most_images)
    torch.testing.assert_close(found, predicting(trained[0], files, "cpu"), atol=0.01, rtol=0)
    assert [shape[0] for shape in tally.inputs if shape[0] <= (most_images or 99)] == sizes
    assert tally.reads == 2 * len(sizes) and sum(map(len, found)) > 10
    assert not lacking_on_mps(tally.operations)


def test_a_run_that_does_not_fit_goes_on_in_parts(second_device, trained, few_shapes, tmp_path):
    words = ["train", "--weights", trained[0], "--data", few_shapes, "--imgsz", 64, "--epochs", 1, *ON_DEVICE]
    (code, output), tally = second_device(printed_by, *words, "--out", tmp_path / "a", most_images=3)
    assert code == 0 and "Training, which adds up the gradients of a batch's parts, ran out of memory on 8" in output
    assert output.count("Validation ran out of memory on 4 images, and goes on with 2") == 1
    assert Counter(shape[0] for shape in tally.inputs)[2] >= 8 + 4
    (code, output), _ = second_device(printed_by, *words, "--out", tmp_path / "b", most_images=0)
    assert code == 2 and "too little memory for one image" in output


def interrupted(data, out, overrides):
    with pytest.raises(KeyboardInterrupt):
        detector.train(data, out, overrides=overrides, on_epoch=stop_after(1))


def test_float16_with_the_device_painter_resumes_exactly_and_on_a_cpu(second_device, few_shapes, tmp_path, cli):
    fast = ["train.precision=float16", "train.paint_on_device=true", "train.cuda_graph=true", "train.batch=6"]
    overrides = [*QUICK, *fast, "train.device=pretend", "train.workers=1"]
    (code, output), _ = second_device(printed_by, "train", "--data", few_shapes, "--out", tmp_path / "a", *overrides)
    assert code == 0 and "Painting in the loader" not in output
    for run in "bc":
        second_device(interrupted, few_shapes, tmp_path / run, overrides)
    assert second_device(printed_by, "train", "--resume", tmp_path / "b")[0][0] == 0
    torch.testing.assert_close(tensors(tmp_path / "a"), tensors(tmp_path / "b"), rtol=0, atol=0)
    code, output = cli("train", "--resume", tmp_path / "c", "--device", "cpu")
    assert code == 0 and "train.cuda_graph is left off" in output and "epoch 2 of 2" in output


def test_evaluate_and_predict_give_the_cpus_answers(second_device, trained, tmp_path):
    weights, data = trained
    for device in ("cpu", "pretend"):
        for command in (["evaluate", "--data", data, "--batch", 5], ["predict", data / "images/val", "--tile", 96]):
            result = tmp_path / f"{command[0]}-{device}.json"
            words = [
                *command,
                "--weights",
                weights,
                "--device",
                device,
                "--json",
                result,
                "--out",
                result.with_suffix(""),
            ]
            (code, _), tally = second_device(printed_by, *words)
            assert code == 0 and bool(tally.inputs) == (device == "pretend")
    scores, found = ([json.loads(path.read_text()) for path in tmp_path.glob(f"{name}*.json")] for name in "ep")
    assert scores[0]["map"] == pytest.approx(scores[1]["map"], abs=1e-4) and scores[0]["map"] > 0.1
    assert len(found[0]) == len(found[1]) > 10


@pytest.mark.slow
@pytest.mark.parametrize("command", ["explain", "compare", "check-data"])
def test_the_smaller_commands(second_device, trained, few_shapes, tmp_path, command):
    words = words_for(command, trained, few_shapes)
    (code, _), tally = second_device(printed_by, command, *words, "--out", tmp_path, *ON_DEVICE)
    assert code == 0 and tally.inputs and any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_adding_classes_with_the_other_optimisers(second_device, trained, few_shapes, tmp_path, optimizer):
    described = put(tmp_path / "dataset.yaml", f"sources: ['{few_shapes}']\nrename: {{circle: coin}}")
    words = ["--weights", trained[0], "--keep-classes", "--data", described, "--epochs", 1, f"optimizer={optimizer}"]
    (code, output), _ = second_device(printed_by, "train", *words, "--out", tmp_path / "run", *ON_DEVICE)
    assert code == 0 and "Best mAP" in output


@pytest.mark.slow
def test_exports_run_there_or_refuse(second_device, trained, tmp_path):
    weights, data = trained
    for format, suffix, refusal in (
        ("pt2", "pt2", ""),
        ("onnx", "onnx", "onnxruntime-gpu"),
        ("openvino", "xml", "CPU"),
    ):
        exported = detector.export(weights, tmp_path / f"model.{suffix}", format)
        (code, output), tally = second_device(printed_by, "evaluate", "--weights", exported, "--data", data, *ON_DEVICE)
        assert (code, bool(tally.inputs)) == ((2, False) if refusal else (0, True)) and refusal in output


@pytest.mark.slow
def test_a_study(second_device, few_shapes, tmp_path):
    plugin = put(tmp_path / "plugin.py", "import tests.second_device")
    study = put(tmp_path / "study.yaml", "recipe: default\nvariants: {plain: {}}")
    words = [study, "--data", few_shapes, "--out", tmp_path / "out", "--seeds", 1, "--plugin", plugin, *QUICK[:-1]]
    (code, _), tally = second_device(printed_by, "ablate", *words, *ON_DEVICE)
    figures = {row["figure"]: row["mean"] for row in csv.DictReader((tmp_path / "out/results.csv").open())}
    assert code == 0 and tally.inputs and float(figures["latency (ms)"]) > 0

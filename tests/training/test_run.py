import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from multiprocessing import active_children

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detector
from detector.engine.checkpoint import load_checkpoint
from detector.loader.workers import load
from detector.training.run_folder import claim
from examples.shapes import make_shapes
from tests.helpers import QUICK, ROOT, TINY, assert_same_runs, command, put, stop_after, write_layout


def test_it_learns_and_leaves_a_whole_run_folder(trained):
    weights, data = trained
    run, figures = weights.parent, detector.evaluate(data, weights=weights, device="cpu")
    assert figures["map50"] > 0.6
    assert {"last.pt", "config.yaml", "metrics.csv", "curves.png"} < {path.name for path in run.iterdir()}
    assert {"versions", "git_commit"} < json.loads((run / "run.json").read_text()).keys()
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    assert max(float(row["val/map"] or 0) for row in rows) == pytest.approx(figures["map"], abs=1e-4)
    tags = EventAccumulator(str(run)).Reload().Tags()["scalars"]
    assert {f"{part}/{term}" for part in ("train", "val") for term in ("box", "class", "dfl")} < set(tags)


@pytest.mark.parametrize("recipe", ["default", "stock"])
def test_a_resumed_run_is_the_same_bit_for_bit(recipe, few_shapes, tmp_path):
    options = {
        "config": recipe,
        "overrides": [*QUICK, "train.epochs=4", "train.accumulate_to=8", "schedule.mosaic_off=1"],
    }
    detector.train(few_shapes, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        detector.train(few_shapes, tmp_path / "broken", on_epoch=stop_after(2), **options)
    detector.resume(tmp_path / "broken", workers=1)
    assert_same_runs(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_kills_and_signals_at_any_moment_lose_nothing(few_shapes, tmp_path):
    def heed_ctrl_c():  # a test run in the background would pass on its ignoring of SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words, run = ["train", "--data", few_shapes, *QUICK, "train.epochs=40", "--out"], tmp_path / "broken"
    subprocess.run(command(*words, tmp_path / "whole"), check=True, cwd=ROOT, capture_output=True)
    for number, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        again = ["train", "--resume", run] if run.exists() else [*words, run]
        with subprocess.Popen(command(*again), cwd=ROOT, text=True, preexec_fn=heed_ctrl_c, **pipes) as child:
            next(line for line in child.stdout if line.startswith("epoch"))
            while number == signal.SIGKILL and not list(run.glob(".*partial*")) and child.poll() is None:
                time.sleep(0.0005)  # until a file is half written
            child.send_signal(number)
            complaint = child.stderr.read()
        assert child.returncode == code and "Traceback" not in complaint and ("--resume" in complaint or code < 0)
    subprocess.run(command("train", "--resume", run), check=True, cwd=ROOT, capture_output=True)
    assert_same_runs(tmp_path / "whole", run)
    assert not list(run.glob(".*partial*"))


def test_a_run_is_never_overwritten_or_shared(cli, few_shapes, tmp_path):
    put(tmp_path / "used/notes.txt", "mine")
    code, text = cli("train", "--data", few_shapes, "--out", tmp_path / "used", *QUICK)
    assert code == 2 and "not empty" in text and [path.name for path in (tmp_path / "used").iterdir()] == ["notes.txt"]
    with claim(tmp_path / "busy"):
        code, text = cli("train", "--data", few_shapes, "--out", tmp_path / "busy", *QUICK)
    assert code == 2 and "another run" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "nowhere"], "nowhere: no such file"),
        (["--config", "yolov9"], "Did you mean"),
        (["--batch", "0"], "1 or more"),
        (["--epoch", "3"], "unrecognised"),
        (["train.device=cuda:99"], "not available"),
        (["--weights", "nowhere.pt"], "nowhere.pt"),
        (["--plugin", "nowhere.py"], "nowhere.py"),
        (["data.val=test"], "no split 'test'"),
        (["optimizer.rate=1"], "Unknown key 'optimizer.rate'"),
        (["--resume", "x"], "keeps its own settings"),
    ],
)
def test_mistakes_exit_2_before_anything_is_written(cli, few_shapes, tmp_path, words, message):
    code, text = cli("train", "--data", few_shapes, "--out", tmp_path / "run", *QUICK, *words)
    assert code == 2 and message in text and not (tmp_path / "run").exists()


def test_divergence_stops_and_keeps_the_last_good_checkpoint(cli, few_shapes, tmp_path):
    code, text = cli("train", "--data", few_shapes, "--out", tmp_path, *QUICK, "optimizer={type: sgd, lr: 1e30}")
    assert code == 2 and "diverged" in text
    assert all(tensor.isfinite().all() for tensor in load_checkpoint(tmp_path / "last.pt").weights.values())


def test_early_stopping(few_shapes, tmp_path):
    rows, frozen = (
        [],
        ["optimizer={type: sgd, lr: 0}", "train.norm_momentum=0", "train.epochs=9", "schedule.patience=2"],
    )
    detector.train(few_shapes, tmp_path, overrides=[*QUICK, *frozen, "schedule.validate_every=1"], on_epoch=rows.append)
    assert [row["epoch"] for row in rows] == [1, 2, 3]


def test_a_timed_run_finishes_its_schedule_and_resumes(few_shapes, tmp_path, monkeypatch):
    clock, rows = iter(np.arange(1, 1e5, 0.25).tolist()), []
    ticking = type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))})
    for module in ("run", "loop", "schedule"):
        monkeypatch.setattr(f"detector.training.{module}.time", ticking)
    with pytest.raises(KeyboardInterrupt):
        detector.train(few_shapes, tmp_path, overrides=QUICK, minutes=1, on_epoch=stop_after(3))
    detector.resume(tmp_path, on_epoch=rows.append)
    assert rows[0]["epoch"] == 4 and 50 < rows[-1]["seconds"] <= 60
    assert "val/map" in rows[-1] and rows[-1]["lr"] < 0.1 * rows[0]["lr"]


def test_a_full_disk_keeps_the_previous_checkpoint(few_shapes, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    def fill(row):
        if row["epoch"] == 2:
            monkeypatch.setattr("detector.files.os.fsync", full)

    with pytest.raises(detector.UserError, match="No space left"):
        detector.train(few_shapes, tmp_path, overrides=[*QUICK, "train.epochs=5"], on_epoch=fill)
    monkeypatch.undo()
    assert load_checkpoint(tmp_path / "last.pt").epoch in (1, 2) and not list(tmp_path.glob(".*partial*"))
    detector.resume(tmp_path)
    assert load_checkpoint(tmp_path / "last.pt").epoch == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_deleted_mid_run(few_shapes, tmp_path, workers):
    data = shutil.copytree(few_shapes, tmp_path / "data")
    image, overrides = (
        data / "images/train/train0003.jpg",
        [*QUICK, "train.epochs=4", "data.store_gb=0", "augment.mosaic_pool=0"],
    )
    with pytest.raises(detector.UserError, match=r"train0003\.jpg: No such file") as error:
        detector.train(
            data, tmp_path / "run", overrides=overrides, workers=workers, on_epoch=lambda _: image.unlink(True)
        )
    assert "--resume" in error.value.__notes__[0] and "Traceback" not in str(error.value)
    with pytest.raises(detector.UserError, match="changed since the run began"):
        detector.resume(tmp_path / "run")
    shutil.copy(few_shapes / "images/train/train0003.jpg", image)
    detector.resume(tmp_path / "run")
    assert load_checkpoint(tmp_path / "run/last.pt").epoch == 4


def test_a_store_too_large_for_shared_memory_decodes_on_demand(cli, few_shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.training.feed.free_shared_memory", lambda: 200_000)
    code, text = cli("train", "--data", few_shapes, "--out", tmp_path, *QUICK, "train.batch=2", "train.workers=2")
    assert code == 0 and "1 workers; images decoded as they are read" in text


@pytest.mark.parametrize("start", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_dead_worker(few_shapes, tmp_path, monkeypatch, start):
    monkeypatch.setattr("detector.training.feed.load", partial(load, multiprocessing_context=start))

    def kill(_):
        for worker in active_children():
            worker.kill()

    with pytest.raises(detector.UserError, match="loader process died"):
        detector.train(few_shapes, tmp_path, overrides=[*QUICK, "train.epochs=9"], workers=1, on_epoch=kill)
    assert load_checkpoint(tmp_path / "last.pt").epoch >= 1


def test_a_held_out_split_is_recorded_and_scored_again(tmp_path):
    data = write_layout(tmp_path / "data", "kitti", ["Car"], [[("Car", 4, 4, 40, 46)]] * 10)
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    detector.train(data, tmp_path / "run", overrides=[*QUICK, "train.paint_on_device=true"])
    assert 1 <= (held_out := len((tmp_path / "run/holdout.txt").read_text().split())) <= 4
    assert before == {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    figures = detector.evaluate(
        shutil.move(data, tmp_path / "moved"), weights=tmp_path / "run/best.pt", protocol="kitti"
    )
    assert (figures["split"], figures["images"]) == ("holdout", held_out)


def test_what_people_share_names_no_file(tmp_path):
    data = write_layout(tmp_path / "clinic", "yolo", ["a"], [[("a", 4, 4, 40, 46)]] * 10)
    for file in list(data.rglob("00*")):
        file.rename(file.with_stem(f"patient-{file.stem}"))
    detector.train(data, tmp_path / "run", overrides=QUICK)
    program = detector.export(tmp_path / "run/best.pt", tmp_path, "pt2", fixed=True)
    for file in (tmp_path / "run/best.pt", tmp_path / "run/last.pt", program):
        assert b"patient" not in file.read_bytes() and b"clinic" not in file.read_bytes()
    assert b"held_out" not in program.read_bytes() and b"trained_on" not in program.read_bytes()
    by_record, by_rule = (
        detector.evaluate(data, weights=own, split="holdout") for own in (tmp_path / "run/last.pt", program)
    )
    assert by_record["images"] == by_rule["images"] < 10 and not by_rule["notes"]
    assert "--split holdout" in detector.evaluate(data, weights=program)["notes"][0]


@pytest.mark.parametrize("setting", ["data.holdout=0.6", "data.split_rules=1"])
def test_an_export_is_not_scored_on_a_holdout_other_than_its_own(few_shapes, tmp_path, setting):
    detector.train(few_shapes, tmp_path / "run", overrides=[*QUICK, "train.epochs=1", "data.val=holdout", setting])
    program = detector.export(tmp_path / "run/best.pt", tmp_path, "pt2", fixed=True)
    with pytest.raises(detector.UserError, match="held out other images"):
        detector.evaluate(few_shapes, weights=program, split="holdout")


def test_a_finished_run_says_how_to_go_on(cli, trained):
    before = trained[0].with_name("last.pt").stat().st_mtime_ns
    code, text = cli("train", "--resume", trained[0].parent)
    assert code == 0 and f"--weights {trained[0].with_name('last.pt')} --epochs N --data {trained[1]}" in text
    assert trained[0].with_name("last.pt").stat().st_mtime_ns == before


def test_without_out_each_run_gets_a_new_folder(cli, few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "runs/train7/notes.txt", "mine")
    assert cli("train", "--data", few_shapes, *QUICK, "train.epochs=1")[0] == 0
    assert (tmp_path / "runs/train8/best.pt").exists()


def test_early_figures_on_a_small_set_mean_something(tmp_path):
    rows, data = [], make_shapes(tmp_path / "data", 48, 12, (96, 72))

    def stop(row):
        rows.append(row)
        if row["epoch"] == 16:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        detector.train(
            data, tmp_path / "run", overrides=[*TINY, "schedule.validate_every=16"], imgsz=96, epochs=40, on_epoch=stop
        )
    assert rows[-1]["val/map50"] > 0.3  # after 48 steps


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_one_image_with_5000_boxes_trains_within_2_gb(tmp_path):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 540, (5000, 2))
    boxes = [("a", *box) for box in np.c_[corners, corners + rng.uniform(4, 100, (5000, 2))].tolist()]
    data = write_layout(tmp_path / "data", "voc", ["a"], [boxes] * 2, (640, 640))
    script = f"import detector; detector.train({str(data)!r}, {str(tmp_path / 'run')!r}, 'yolov8n-p2', epochs=2, "
    script += "device='cpu', overrides=['schedule.sizes=[1]']); print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, capture_output=True, text=True).stdout
    assert int(status.split("VmHWM:")[1].split()[0]) < 2 * 2**20


def torchrun(*words, **options):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    return subprocess.run(
        [*launcher, "train.py", *map(str, words)], cwd=ROOT, capture_output=True, text=True, timeout=240, **options
    )


DIES = """
import os
from detector import register

@register("loss_term", "dies")
def dies():
    calls = []
    def term(predictions, targets, assignment):
        calls.append(1)
        if os.environ.get("DIE") and os.environ["RANK"] == "1" and len(calls) == 8:
            os._exit(9)
        return assignment.scores.sum() * 0
    return term
"""


@pytest.mark.slow
def test_two_processes_equal_one_and_a_dead_rank_ends_the_run(few_shapes, tmp_path, monkeypatch):
    plugin = put(tmp_path / "dies.py", DIES)
    settings = [
        *QUICK,
        "train.epochs=3",
        "train.freeze=['*.norm']",
        "train.precision=float32",
        "optimizer=sgd",
        "train.accumulate_to=8",
    ]
    settings += ["loss.extra=[dies]"]
    alone = detector.train(few_shapes, tmp_path / "one", overrides=settings, plugins=[plugin])
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        assert torchrun("--data", few_shapes, "--out", tmp_path / "two", "--plugin", plugin, *settings).returncode != 0
    assert load_checkpoint(tmp_path / "two/last.pt").epoch in (1, 2)
    done = torchrun("--resume", tmp_path / "two", "--plugin", plugin)
    assert done.returncode == 0 and done.stdout.count("Best mAP") == 1, done.stderr
    one, two = (load_checkpoint(tmp_path / name / "last.pt") for name in ("one", "two"))
    torch.testing.assert_close(one.weights, two.weights, atol=1e-5, rtol=1e-4)
    last = two.training["progress"]["history"][-1]
    assert [last[key] for key in ("train/box", "val/map")] == pytest.approx(
        [alone["train/box"], alone["val/map"]], abs=1e-4
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "fast",
    [["train.cuda_graph=false"], ["train.cuda_graph=true", "train.paint_on_device=true"]],
    ids=["eager", "graphs"],
)
def test_it_learns_resumes_and_predicts_on_a_gpu(trained, tmp_path, fast):
    with suppress(KeyboardInterrupt):
        detector.train(
            trained[1], tmp_path, overrides=fast, epochs=10, imgsz=128, batch=8, device="cuda", on_epoch=stop_after(5)
        )
    assert detector.resume(tmp_path)["val/map50"] > 0.6
    image = trained[1] / "images/val/val0000.jpg"
    replayed = detector.load(tmp_path / "best.pt", device="cuda", cuda_graph=True)
    expected = detector.load(tmp_path / "best.pt", device="cpu")(image).boxes
    for _ in range(6):
        np.testing.assert_allclose(replayed(image).boxes[0], expected[0], atol=0.5)


def test_an_epoch_is_on_disk_when_its_callback_runs(few_shapes, tmp_path):
    saved = []
    detector.train(
        few_shapes,
        tmp_path,
        overrides=QUICK,
        on_epoch=lambda _: saved.append(load_checkpoint(tmp_path / "last.pt").epoch),
    )
    assert saved == [1, 2]


def test_a_late_resume_does_not_roll_a_run_back(few_shapes, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        detector.train(few_shapes, tmp_path, overrides=QUICK, on_epoch=stop_after(1))

    def after_a_rival(path):
        monkeypatch.undo()
        detector.resume(path)
        return claim(path)

    monkeypatch.setattr("detector.training.run.claim", after_a_rival)
    with pytest.raises(detector.UserError, match="another run went on"):
        detector.resume(tmp_path)
    assert load_checkpoint(tmp_path / "last.pt").epoch == 2

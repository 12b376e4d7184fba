"""Files survive: none is replaced unasked, an input never is, and an output is whole or absent."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

import detector
from detector import UserError
from tests.helpers import ROOT, command, put, write_layout

FOUND = '[{"image_id": 0, "category_id": 2, "bbox": [4, 4, 26, 26], "score": 0.5}]'


@pytest.fixture
def data(tmp_path):
    return write_layout(tmp_path / "set", "coco", ["a"], [[("a", 4, 4, 30, 30)]] * 6)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "evaluate --detections found.json --data set --json out/r.json",
        "evaluate --detections found.json --data set --out out",
        "evaluate --detections found.json --data set --out out --save voc --save coco",
        "check-data --data set --imgsz 64 --out out",
        "check-data --data set --json out/r.json",
        "split --data set --out out",
        "summary --imgsz 32 --json out/r.json",
        "predict --weights WEIGHTS set/train2017 --json out/r.json",
    ],
)
def test_a_result_is_replaced_only_with_overwrite(cli, data, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "found.json", FOUND)
    words = [ROOT / "tests/fixtures/format-1/run/best.pt" if word == "WEIGHTS" else word for word in words.split()]
    assert cli(*words)[0] == 0
    written = list(contents(tmp_path / "out"))
    for file in written:  # each is enough to stop the command
        for other in written:
            other.unlink(missing_ok=True)
        put(file, "mine")
        code, text = cli(*words)
        assert code == 2 and "--overwrite" in text and contents(tmp_path / "out") == {file: b"mine"}
        for folder in (tmp_path / "out").glob("*/"):
            shutil.rmtree(folder)
    assert cli(*words, "--overwrite")[0] == 0 and b"mine" not in contents(tmp_path / "out").values()


@pytest.mark.parametrize(
    "words",
    [
        "evaluate --detections rep/detections.json --data set --out rep --save coco",
        "evaluate --detections rep/detections.json --data set --json link.json",
        "evaluate --detections rep/detections.json --data merged.yaml --json set/annotations/instances_train2017.json",
        "evaluate --detections rep/detections.json --data set --out new --save coco --json new/detections.json",
        "check-data --data merged.yaml --json set/train2017/000.png",
        "check-data --data set --json set/annotations/instances_train2017.json",
        "summary --config mine.yaml --json mine.yaml",
        "predict --weights WEIGHTS set/train2017 --json set/train2017/001.png",
    ],
)
def test_an_input_is_never_replaced(cli, data, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    os.link(put(tmp_path / "rep/detections.json", FOUND), "link.json")
    put(tmp_path / "merged.yaml", "sources: [set]")
    put(tmp_path / "mine.yaml", "extends: yolov8n")
    words = [ROOT / "tests/fixtures/format-1/run/best.pt" if word == "WEIGHTS" else word for word in words.split()]
    before = contents(tmp_path)
    code, text = cli(*words, "--overwrite")
    assert code == 2 and ("inputs" in text or "twice" in text) and contents(tmp_path) == before


@contextmanager
def files_of_at_most(size):
    """As on a full disk, a write beyond this fails."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_folder_of_results_is_whole_or_absent(data, tmp_path):
    found = put(tmp_path / "found.json", json.dumps(json.loads(FOUND) * 50))
    with pytest.raises(UserError, match="cannot be written"), files_of_at_most(1000):
        detector.evaluate(data, detections=found, out=tmp_path / "out", save="kitti")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_command_finishes_in_silence_when_its_reader_has_left(data, tmp_path):
    put(tmp_path / "found.json", FOUND)
    words = ["evaluate", "--detections", tmp_path / "found.json", "--data", data, "--json", tmp_path / "scores.json"]
    with subprocess.Popen(command(*words), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        complaint = child.stderr.read()
    assert (child.returncode, complaint) == (0, b"") and (tmp_path / "scores.json").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_result_that_cannot_be_printed_is_an_error(data, tmp_path):
    put(tmp_path / "found.json", FOUND)
    words = command("evaluate", "--detections", tmp_path / "found.json", "--data", data)
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with open("/dev/full", "w") as full:
        done = subprocess.run(words, cwd=ROOT, env=unbuffered, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "No space left" in done.stderr

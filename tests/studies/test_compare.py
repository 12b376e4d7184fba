import csv
from pathlib import Path

import pytest

import detector
from detector.files import short_names
from tests.helpers import QUICK


def test_two_runs_side_by_side(cli, trained, few_shapes, tmp_path):
    detector.train(few_shapes, tmp_path / "weak", overrides=QUICK)
    words = [trained[0].parent, tmp_path / "weak", "--out", tmp_path / "out"]
    code, text = cli("compare", *words)
    summary, by_class = (
        list(csv.DictReader((tmp_path / "out" / name).read_text("utf-8-sig").splitlines()))
        for name in ("summary.csv", "per_class.csv")
    )
    figures = detector.evaluate(trained[1], weights=trained[0])
    assert code == 0 and "IoU 0.5" in text and float(summary[0]["mAP50-95"]) == pytest.approx(figures["map"])
    assert float(summary[1]["mAP50-95"]) < 0.1 and summary[1]["imgsz"] == "64"
    assert float(by_class[1][f"{summary[0]['run']} mAP50-95"]) == pytest.approx(figures["per_class"]["square"]["map"])
    assert (tmp_path / "out/curves.pdf").read_bytes().startswith(b"%PDF")
    assert {"curves.png", "trade-off.png", "differences.png"} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert "exists already" in cli("compare", *words)[1] and cli("compare", words[0], *words[2:])[0] == 2
    assert "a run's folder" in cli("compare", *words[:3], words[1], "--overwrite")[1]
    assert "nope: no such" in cli("compare", tmp_path / "nope", *words[1:])[1]


def test_runs_are_named_by_what_tells_them_apart():
    assert short_names([Path("/r/a/run/best.pt"), Path("/r/b/run/best.pt")]) == ["a", "b"]
    assert short_names([Path("/r/a/best.pt"), Path("/r/a/last.pt"), Path("/r/b")]) == ["a/best.pt", "a/last.pt", "b"]

import csv
import json
import shutil

import pytest

from detector.config import SHIPPED, load_config
from detector.engine.study import load_study
from tests.helpers import QUICK, put

STUDY = """
recipe: default
classes: [circle]
variants:
  plain: {published: {map50: 83.6}}
  broken: {overrides: [model.head=missing]}
  ghost: {config: yolov8n-ghost}
"""


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("studies/*.yaml")), ids=lambda path: path.stem)
def test_shipped_studies_have_distinct_valid_variants(path):
    study = load_study(path.stem)
    configs = [str(load_config([*study.recipe, *own.config], own.overrides)) for own in study.variants.values()]
    assert len(set(configs)) == len(configs) > 1


@pytest.mark.slow
def test_a_study_survives_a_failure_and_resumes(cli, few_shapes, tmp_path):
    data = shutil.copytree(few_shapes, tmp_path / "data")
    words = [
        "ablate",
        put(tmp_path / "study.yaml", STUDY),
        "--data",
        data,
        "--out",
        tmp_path / "out",
        "--seeds",
        1,
        *QUICK,
    ]
    code, text = cli(*words)
    assert code == 2 and "1 of 3 runs failed" in text
    scores = next((tmp_path / "out").glob("*/ghost/seed0/scores.json"))
    written = scores.with_name("run").joinpath("last.pt").stat().st_mtime_ns
    put(tmp_path / "study.yaml", STUDY.replace("  broken", "#"))
    assert cli(*words)[0] == 0 and scores.with_name("run").joinpath("last.pt").stat().st_mtime_ns == written
    rows = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    row = next(row for row in rows if (row["variant"], row["figure"]) == ("ghost", "parameters (M)"))
    assert float(row["mean"]) == pytest.approx(json.loads(scores.read_text())["parameters"] / 1e6)
    code, text = cli(*words, "train.epochs=3")
    assert code == 2 and "other settings" in text
    put(tmp_path / "study.yaml", STUDY.replace("  broken", "#") + "split: train")
    assert cli(*words)[0] == 0 and json.loads(scores.read_text())["split"] == "train"
    put(tmp_path / "study.yaml", STUDY.replace("  broken", "#"))
    assert cli(*words)[0] == 0 and json.loads(scores.read_text())["split"] == "val"
    put(data / "labels/val/val0000.txt", "")
    code, text = cli(*words)
    assert code == 2 and "other settings or data" in text

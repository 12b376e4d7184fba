import csv
import json
import shutil
import sys
from types import SimpleNamespace

import cv2
import pytest
import torch

import detector
from detector import registry
from detector.cli import main
from detector.config import SHIPPED, load_config
from detector.data.dataset import Dataset
from detector.engine.checkpoint import load_checkpoint
from detector.studies.study import configs_of, load_study, plan_runs
from tests.helpers import QUICK, ROOT, put

STUDY = """
recipe: default
classes: [circle]
variants:
  plain: {published: {map50: 83.6}}
  broken: {overrides: [model.head=missing]}
  ghost: {config: yolov8n-ghost}
"""
ONE = "recipe: default\nvariants: {a: {}}\n"


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("studies/*.yaml")), ids=lambda path: path.stem)
def test_shipped_studies_have_distinct_valid_variants(path):
    study = load_study(path.stem)
    configs = [str(load_config([*study.recipe, *own.config], own.overrides)) for own in study.variants.values()]
    assert len(set(configs)) == len(configs) > 1


def in_this_process(command, **_):
    code = int(any(map(main, json.loads(command[-1]))))
    return SimpleNamespace(returncode=code, poll=lambda: code)


@pytest.fixture
def ablate(cli, few_shapes, tmp_path, monkeypatch):
    """Runs a study on a copy of the data. Its children run in this process, which is much quicker."""
    shutil.copytree(few_shapes, tmp_path / "data")

    def call(study, *words, real=False):
        place = ["--data", tmp_path / "data", "--out", tmp_path / "out", "--seeds", 1]
        with monkeypatch.context() as patch:
            if not real:
                patch.setattr("detector.studies.ablate.Popen", in_this_process)
            return cli("ablate", put(tmp_path / "study.yaml", study), *place, *QUICK, *words)

    return call


def results(out):
    rows = csv.DictReader((out / "results.csv").read_text().splitlines())
    return {(row["variant"], row["figure"]): row for row in rows}


@pytest.mark.slow
def test_a_study_survives_a_failure_and_resumes(ablate, tmp_path):
    code, text = ablate(STUDY, "--jobs", 2, real=True)
    assert (
        code == 2
        and "1 of 3 runs failed" in text
        and "missing" in (tmp_path / "out/data/broken/seed0/log.txt").read_text()
    )
    last = tmp_path / "out/data/ghost/seed0/run/last.pt"
    written, parameters = (
        last.stat().st_mtime_ns,
        sum(map(torch.numel, load_checkpoint(last).build_model().parameters())),
    )
    assert ablate(STUDY.replace("  broken", "#"), real=True)[0] == 0 and last.stat().st_mtime_ns == written
    assert float(results(tmp_path / "out")["ghost", "parameters (M)"]["mean"]) == pytest.approx(parameters / 1e6)


def test_equal_variants_see_the_same_data_and_so_differ_by_nothing(ablate, tmp_path):
    assert ablate(ONE.replace("a: {}", "a: {}, b: {}"), "--seeds", 2, "train.epochs=1")[0] == 0
    weights = {path.parts[-4:-2]: load_checkpoint(path).weights for path in tmp_path.glob("out/*/*/*/run/last.pt")}
    torch.testing.assert_close(weights["a", "seed1"], weights["b", "seed1"], rtol=0, atol=0)
    assert not torch.equal(*(weights["a", seed]["backbone.stem.conv.weight"] for seed in ("seed0", "seed1")))
    row = results(tmp_path / "out")["b", "mAP50"]
    assert (row["seeds"], float(row["difference"]), float(row["half_width"])) == ("2", 0, 0)


def test_stale_scores_are_never_reported(ablate, tmp_path):
    code, text = ablate(ONE + "split: train")
    assert code == 0 and "data train: results" in text and "trained on 12 of these 12" in text
    code, text = ablate(ONE)
    assert code == 0 and "data val: results" in text and "trained on 12" not in text
    assert "training on" not in ablate(ONE, "--workers", 1)[1]

    label = tmp_path / "data/labels/val/val0000.txt"
    before = label.read_text()
    put(label, "")
    assert "other images or labels" in ablate(ONE)[1]
    put(label, before)
    (tmp_path / "out/data/a/seed0/run/last.pt").unlink()
    assert "other settings (in train)" in ablate(ONE, "train.epochs=3")[1] and ablate(ONE)[0] == 0


def test_a_run_that_never_finished_an_epoch_may_be_planned_anew(ablate):
    assert ablate(ONE, "optimizer={type: sgd, lr: 1e30}")[0] == 2 and ablate(ONE)[0] == 0


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (ONE.replace("a: {}", "a: {}, b: {overrides: [data.val=holdout]}"), "'b' would be scored on other images"),
        (ONE.replace("{}", "{published: {mAP50: 1}}"), "Unknown published figure 'mAP50'"),
        (ONE.replace("{}", "{overrides: [train.epocs=1]}"), "the variant 'a': Unknown key 'train.epocs'"),
        (ONE.replace("{}", "{overrides: {loss.iou: giou}}"), "'variants.a.overrides' takes a list"),
        (ONE + "datasets: [other]", "'datasets' is a group of keys"),
        (ONE + "split: holdout", "no split 'holdout'"),
        (ONE + "protocol: kitti", "only KITTI labels"),
    ],
    ids=range(7),
)
def test_mistakes_are_refused_before_any_training(ablate, tmp_path, study, message):
    code, text = ablate(study)
    assert code == 2 and message in text and not (tmp_path / "out").exists()


def test_other_results_are_never_overwritten(ablate, tmp_path):
    theirs = put(tmp_path / "out/results.csv", "mine")
    assert ablate(ONE)[0] == 2 and theirs.read_text() == "mine"


def test_results_of_an_edited_plugin_are_not_reused(ablate, tmp_path, monkeypatch):
    def with_plugin(helper, *words):
        put(tmp_path / "mine/helper_of_plugin.py", helper)
        for name in ("LOADED_PLUGINS", "PLUGIN_CODE"):  # as in a new process
            monkeypatch.setattr(f"detector.registry.{name}", empty := type(getattr(registry, name))())
            monkeypatch.setattr(f"detector.studies.ablate.{name}", empty)
        sys.modules.pop("helper_of_plugin", None)
        return ablate(ONE, "--plugin", plugin, "train.epochs=1", *words)

    plugin = put(tmp_path / "mine/plugin.py", "import helper_of_plugin")
    put(tmp_path / "mine/helper_of_plugin.py", "")
    monkeypatch.syspath_prepend(tmp_path / "mine")
    assert "training on" in with_plugin("x = 1")[1] and "training on" not in with_plugin("x = 1")[1]
    code, text = with_plugin("x = 22")
    assert code == 2 and "other code in its plugins" in text
    assert "training on" in with_plugin("x = 22", "--overwrite")[1]
    put(plugin, "import helper_of_plugin as renamed")
    assert with_plugin("x = 22")[0] == 2


def test_a_study_of_format_1_goes_on_under_its_own_recipe(cli, tmp_path, monkeypatch):
    """These files stand for users' own. Never regenerate them: migrate."""
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    monkeypatch.setattr("detector.studies.ablate.Popen", in_this_process)
    code, text = cli("ablate", old / "study.yaml", "--data", old / "data", "--out", old / "study", "--seeds", 2)
    assert code == 0 and "seed 0: training" not in text and results(old / "study")["plain", "mAP50"]["seeds"] == "2"
    first, second = (load_checkpoint(path).config for path in sorted(old.glob("study/*/*/*/run/last.pt")))
    assert (first.augment, first.data, first.train.ema_span) == (second.augment, second.data, second.train.ema_span)
    figures = detector.evaluate(old / "data", weights=old / "study/data/plain/seed0/run/last.pt")
    assert (figures["split"], figures["images"]) == ("holdout", 3)


def test_a_study_of_format_1_keeps_its_recipe_for_variants_that_name_a_model(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    runs = plan_runs(load_study("full-models"), "data", Dataset(old / "data"), old / "study", 1, [], None)
    assert [(run.config.loss.p2_below, run.config.train.ema_span) for run in runs] == [(0, 0)] * 3


def test_a_study_of_format_1_that_passed_over_a_validation_split_goes_on_holding_out(cli, tmp_path, monkeypatch):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    for file, setting, unset in (
        (old / "study.yaml", "- data.val=holdout", ""),
        (old / "study/data/plain/seed0/plan.yaml", "val: holdout", "val: null"),
    ):
        file.write_text(file.read_text().replace(setting, unset))
    monkeypatch.setattr("detector.studies.ablate.Popen", in_this_process)
    code, text = cli("ablate", old / "study.yaml", "--data", old / "data", "--out", old / "study", "--seeds", 2)
    assert code == 0 and "seed 0: training" not in text
    assert load_checkpoint(old / "study/data/plain/seed1/run/last.pt").val_split == "holdout"


def test_another_validation_split_is_refused(ablate):
    assert ablate(ONE)[0] == 0
    code, text = ablate(ONE, "data.val=holdout")
    assert code == 2 and "was trained with other images" in text


def test_a_baseline_that_names_yolov8n_keeps_the_recipes_scale(tmp_path):
    study = load_study(
        put(tmp_path / "s.yaml", "recipe: yolov8s\nvariants: {a: {config: yolov8n}, b: {config: yolov8n-p2}}")
    )
    assert [load_config(configs_of(study, own)).model.scale.width for own in study.variants.values()] == [0.5, 0.5]


def test_rescoring_decodes_only_the_images_that_are_scored(ablate, tmp_path, monkeypatch):
    assert ablate(ONE, "data.val=holdout")[0] == 0
    held_out = (tmp_path / "out/data/a/seed0/run/holdout.txt").read_text().split()
    decoded, decode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert ablate(ONE + "protocol: voc12", "data.val=holdout")[0] == 0
    assert len(decoded) == len(held_out)


def test_every_variant_starts_from_the_weights_with_fine_tunings_defaults(ablate, trained, tmp_path):
    study = "recipe: default\nvariants: {a: {}, b: {overrides: [model.backbone.every.down=ghost_conv]}}"
    code, text = ablate(study, "--weights", trained[0], "finetune.rate=0.001", "train.epochs=1")
    assert code == 0 and text.count("of its weights from") == 1 and "'b' has" in text
    start = load_checkpoint(trained[0]).weights["backbone.stem.conv.weight"]
    for variant in "ab":
        last = load_checkpoint(tmp_path / f"out/data/{variant}/seed0/run/last.pt")
        assert (last.weights["backbone.stem.conv.weight"] - start).abs().max() < 0.01
        assert last.config.schedule.sizes == [1.0] and last.config.train.imgsz == 64
    assert "other starting weights" in ablate(study, "finetune.rate=0.001", "train.epochs=1")[1]


def test_images_that_the_weights_were_trained_on_are_not_scored(ablate, trained, tmp_path):
    shutil.copy(next((trained[1] / "images/train").iterdir()), next((tmp_path / "data/images/val").iterdir()))
    code, text = ablate(ONE, "--weights", trained[0])
    assert code == 2 and "trained on 1 images" in text


def test_a_study_of_detections_alone_guards_its_output(ablate, cli, tmp_path):
    put(tmp_path / "theirs.json", "[]")
    study = "recipe: default\nvariants: {a: {detections: theirs.json}}"
    assert "dataset's folder" in ablate(study, "--out", tmp_path / "data/images/val")[1]
    assert ablate(study)[0] == 0 and ablate(study)[0] == 0
    other = shutil.copytree(tmp_path / "data", tmp_path / "other")
    assert (
        "not of a study on 'other'"
        in cli("ablate", tmp_path / "study.yaml", "--data", other, "--out", tmp_path / "out")[1]
    )


def test_another_programs_detections_stand_in_the_table_with_a_bootstrap_interval(ablate, tmp_path):
    for file in (tmp_path / "data/labels/val").iterdir():  # It finds every object of half the images.
        rows = file.read_text().splitlines() if int(file.stem[-1]) % 2 else []
        put(tmp_path / "theirs" / file.name, "".join(f"{row} 0.9\n" for row in rows))
    code, text = ablate(ONE.replace("a: {}", "a: {}, theirs: {detections: theirs}"))
    row = results(tmp_path / "out")["theirs", "mAP50"]
    expected = detector.evaluate(tmp_path / "data", detections=tmp_path / "theirs")["map50"]
    assert code == 0 and float(row["mean"]) == pytest.approx(100 * expected) and expected > 0.2
    assert row["interval_over"] == "images" and 10 < float(row["half_width"]) < 80
    assert "does not cover the noise of training" in text and not (tmp_path / "out/data/theirs").exists()
    assert "no such file" in ablate(ONE.replace("a: {}", "a: {}, b: {}, c: {detections: lost.json}"))[1]
    assert not (tmp_path / "out/data/b").exists()

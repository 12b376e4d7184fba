import pytest

from detector import UserError
from detector.config import SHIPPED, config_to_yaml, load_config
from detector.model import Detector
from tests.helpers import put


def test_scale_and_variant_combine_in_either_order():
    config = load_config(["yolov8s", "yolov8n-p2"])
    assert config == load_config(["yolov8n-p2", "yolov8s"])
    assert (config.model.scale.width, config.model.levels[0]) == (0.5, "p2")


def test_a_file_extends_its_neighbour_and_overrides_win(tmp_path):
    put(tmp_path / "base.yaml", "extends: lsod-yolov8n\ntrain: {epochs: 7, batch: 2}\noptimizer: {lr: 1e-3}")
    config = load_config([put(tmp_path / "mine.yaml", "\ufeffextends: base\r\ntrain: {batch: 4}")], ["train.epochs=9"])
    assert (config.train.epochs, config.train.batch, config.optimizer["lr"]) == (9, 4, 0.001)
    assert config.loss.iou == {"type": "wimiou", "ratio": 0.7}


def test_a_piece_that_changes_type_drops_its_options():
    assert load_config(["lsod-yolov8n"], ["model.head.type=decoupled"]).model.head == {"type": "decoupled"}
    assert load_config([], ["loss.iou=wimiou", "loss.iou.ratio=0.5"]).loss.iou == {"type": "wimiou", "ratio": 0.5}
    assert "adam_lr" not in load_config(["recipes/stock"]).optimizer


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("[mr]*/*.yaml")), ids=lambda path: path.stem)
def test_resolved_configs_read_back_the_same(path, tmp_path):
    config = load_config([path.stem])
    assert load_config([put(tmp_path / "config.yaml", config_to_yaml(config))]) == config
    if path.parent.name == "models":
        assert (config.train, config.optimizer) == (load_config().train, load_config().optimizer)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=3", "Did you mean 'epochs'"),
        ("epochs=3", "Did you mean 'train.epochs'"),
        ("train.epochs=many", "train.epochs"),
        ("train.imgsz=100", "multiple of 32"),
        ("augment.extra={type: mixup}", "takes a list"),
        ("train.freeze=backbone", "takes a list"),
        ("model.backbone.p4.down={type: lawds, group_width: 0}", "at least 1"),
        ("train=3", "group of keys"),
        ("augment.mosaic=2", "from 0 to 1"),
        ("schedule.warmup=soon", "number of epochs"),
        ("model.levels=[p3,p5]", "neighbours"),
        ("model.backbone.p5.blok=c2f", "Did you mean 'block'"),
        ("model.backbone.p5.block=c2f_dnc", "Did you mean 'c2f_dcn'"),
        ("model.neck.topdown.p3.block=c2f", "Did you mean 'top_down'"),
        ("model.neck.top_down.p2.attention=cbam", "no node 'p2'"),
        ("model.neck.top_down.p3.attention={type: cbam, reducton: 2}", "Did you mean 'reduction'"),
        ("model.neck.top_down.p3.attention={type: cbam, reduction: x}", "must be of type int"),
        ("train.device=${oc.env:HOME}", "not expanded"),
    ],
)
def test_mistakes_are_explained(override, message):
    with pytest.raises(UserError, match=message):
        Detector(load_config([], [override]).model, 1)


def test_a_file_that_extends_itself_is_refused(tmp_path):
    with pytest.raises(UserError, match="extends itself"):
        load_config([put(tmp_path / "loop.yaml", "extends: loop")])


def test_the_later_of_two_files_wins(tmp_path):
    assert load_config(["yolov8s", "yolov8n"]) == load_config(["yolov8n"])
    assert load_config(["stock", "default"]) == load_config()
    assert load_config(["yolov8s", "yolov8m", "yolov8s"]) == load_config(["yolov8s"])
    assert load_config(["enhanced-yolov8n", "lsod-yolov8n", "yolov8n"]) == load_config()


def test_defaults_lie_under_the_users_files_and_flags():
    defaults = {"train": {"batch": 8, "imgsz": 96}, "schedule": {"warmup": "1"}}
    config = load_config(["default"], ["train.imgsz=64"], defaults)
    assert (config.train.batch, config.train.imgsz, config.schedule.warmup) == (8, 64, "1")
    assert load_config(["stock"], [], defaults).schedule.warmup == "3"


@pytest.mark.parametrize("text", ["train: {epochs: 1}\ntrain: {batch: 2}", "train:\n  {epochs: 1, 'epochs': 2}"])
def test_a_key_given_twice_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"mine\.yaml:2: the key '\w+' is given twice"):
        load_config([put(tmp_path / "mine.yaml", text)])

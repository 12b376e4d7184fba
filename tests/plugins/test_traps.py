"""The mistakes that a plugin's author makes, and what they are told."""

import pytest
import torch

import detector
from detector import registry
from detector.config import load_config
from detector.engine.checkpoint import Checkpoint, load_checkpoint
from detector.model import Detector
from tests.helpers import QUICK, TINY, put

PLUGIN = """import torch
from detector import register

@register("attention", "{name}")
class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return {expression}
"""
SMALL = [*TINY, "model.levels=[p3]"]


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.PIECES, "attention", dict(registry.PIECES["attention"]))
    monkeypatch.setattr(registry, "REPLACED", set())
    loaded = len(registry.LOADED_PLUGINS)

    def write(expression, name="mine"):
        file = put(tmp_path / "mine.py", PLUGIN.format(name=name, expression=expression))
        return ["--plugin", file, f"model.backbone.p2.attention={name}"]

    yield write
    del registry.LOADED_PLUGINS[loaded:]


def test_view_on_a_channels_last_map(cli, plugin, few_shapes, tmp_path):
    words = plugin("x.view(len(x) * 2, -1).view(x.shape) * self.gain")
    for command in (["train", "--data", few_shapes, "--out", tmp_path / "run", *QUICK], ["summary", *SMALL]):
        code, text = cli(*command, *words)
        assert code == 2 and "mine.py:11: `return x.view(" in text and "Use `.reshape`" in text


@pytest.mark.parametrize(
    ("expression", "failing", "words"),
    [
        ("x", "gives every parameter a gradient", "attention.gain"),
        ("(x - x.mean()) * self.gain + x.mean(0)", "keeps a batch's images apart", "rest of its batch"),
        ("x * self.gain + torch.zeros(x.shape[1], 1, 1)", "makes its tensors on", "mine.py:11"),
        ("x * self.gain", None, ""),
    ],
)
def test_summary_names_the_check_that_fails(cli, plugin, monkeypatch, expression, failing, words):
    monkeypatch.setattr("detector.tools.contract._Trial.exports", lambda _: None)
    code, text = cli("summary", *SMALL, *plugin(expression))
    failures = [line for line in text.splitlines() if line.startswith("FAILS")]
    assert code == 0 and words in text and text.count("\nok ") + len(failures) == 8
    assert [failing in line for line in failures] == ([True] if failing else [])


def test_summary_stops_at_a_block_that_takes_one_size(cli, plugin):
    code, text = cli("summary", *SMALL, "--imgsz", 64, *plugin("x @ x * self.gain"))
    assert code == 2 and "would not train" in text and "mine.py:11" in text


@pytest.mark.slow
def test_summary_exports_a_sound_block(cli, plugin):
    code, text = cli("summary", *SMALL, *plugin("x * self.gain"))
    assert code == 0 and "ok     exports" in text and "FAILS" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "cure", "has_line"),
    [
        ("x * self.gain if x.sum() > 0 else x", "torch.where", True),
        ("torch.from_numpy(x.detach().numpy()) * self.gain", "NumPy", True),
        ("x * torch.special.i0e(self.gain * x)", "--format pt2", True),
        ("x * self.gain / int(x.shape[2])", "--fixed", False),
    ],
)
def test_a_block_that_cannot_be_exported(cli, plugin, tmp_path, expression, cure, has_line):
    flag, file, slot = plugin(expression)
    registry.load_plugins([file])
    config = load_config([], [*SMALL, slot])
    weights = put(tmp_path / "model.pt", Checkpoint(config, ["a"], Detector(config.model, 1).state_dict()).to_bytes())
    code, text = cli("export", "--weights", weights, flag, file, "--out", tmp_path / "model.onnx")
    assert code == 2 and cure in text and ("mine.py:11" in text) == has_line and len(text) < 700


def test_a_plugin_may_bring_its_own_version_of_a_well_known_piece(plugin, caplog):
    _, file, slot = plugin("x * self.gain", name="se")
    registry.load_plugins([file])
    assert type(Detector(load_config([], [*SMALL, slot]).model, 1).backbone.p2.attention).__name__ == "Mine"
    assert "takes the place of the shipped one" in caplog.text
    with pytest.raises(detector.UserError, match="registered twice"):
        detector.register("attention", "se")(lambda: None)


@pytest.mark.parametrize("format", [3, 4])
def test_without_that_plugin_the_shipped_piece_does_not_stand_in(plugin, tmp_path, format):
    _, file, slot = plugin("x * self.gain", name="se")
    registry.load_plugins([file])
    config = load_config([], [*SMALL, slot])
    weights = put(tmp_path / "model.pt", Checkpoint(config, ["a"], Detector(config.model, 1).state_dict()).to_bytes())
    if format == 3:
        torch.save(
            {key: value for key, value in torch.load(weights).items() if key != "replaced"} | {"format": 3}, weights
        )
    assert load_checkpoint(weights).build_model().backbone.p2.attention.gain == 1
    registry.REPLACED.clear()
    with pytest.raises(detector.UserError, match="a plugin's attention 'se'"):
        load_checkpoint(weights).build_model()

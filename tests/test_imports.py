import ast
import subprocess
import sys

import pytest

from tests.helpers import ROOT, put, write_layout

LAYERS = {"blocks": 1, "model": 2, "loss": 2, "data": 2, "metrics": 2}
LAYERS |= {"deploy": 3, "finetune": 3, "report": 3, "engine": 4, "cli": 5}


def test_imports_run_one_way():
    files = [
        file for file in (ROOT / "detector").rglob("*.py") if file.parent.name != "detector" or file.stem[0] != "_"
    ]
    assert len(files) > 50
    for file in files:
        own = file.relative_to(ROOT / "detector").parts[0]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names):
                    other = name.split(".")[1] if name.startswith("detector.") else None
                    assert other == own or other not in LAYERS or LAYERS[other] < LAYERS.get(own, 0), (file, name)


@pytest.mark.parametrize("task", ["help", "score"])
def test_torch_is_not_imported_without_need(task, tmp_path):
    data = write_layout(tmp_path / "data", "coco", ["a"], [[("a", 1, 1, 9, 9)]])
    score = ["evaluate", "--detections", put(tmp_path / "d.json", "[]"), "--data", data, "--out", tmp_path / "out"]
    words = ["train", "--help"] if task == "help" else score
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "detector", *words], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0
    assert "detector.cli" in done.stderr and " torch" not in done.stderr

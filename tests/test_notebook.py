import re

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_the_notebook_goes_round_the_whole_loop(tmp_path, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    for name in ("TMPDIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/loop.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/jpeg" in output.get("data", {}) for output in outputs)
    counts = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert re.search(r"rightwards +circle +2", counts) and re.search(r"leftwards +square +1", counts)

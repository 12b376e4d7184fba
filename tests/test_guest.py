"""The library leaves its host's process as it found it, and users' names stay text wherever they are shown."""

import csv
import subprocess
import sys
from types import SimpleNamespace

import pytest

from detector.cli.process import keep_freed_memory
from detector.report.tables import to_csv
from tests.helpers import QUICK, ROOT, picture, put, write_layout

HOST = """
import sys, warnings
import numpy as np, torch, detector

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

torch.manual_seed(5)
before = torch.get_rng_state()
detector.train(sys.argv[1], sys.argv[2], overrides=sys.argv[3:])
detector.load(sys.argv[2] + "/best.pt")(np.zeros((64, 64, 3), np.uint8))
assert torch.equal(torch.get_rng_state(), before) and not torch.backends.cudnn.benchmark
assert not any("Bomb" in entry[2].__name__ for entry in warnings.filters)
size = resident()
np.ones(200 << 20, np.uint8)
assert resident() - size < 50 << 20
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
def test_training_and_loading_change_nothing_for_the_host(few_shapes, tmp_path):
    done = subprocess.run([sys.executable, "-c", HOST, few_shapes, tmp_path, *QUICK], capture_output=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(("limit", "expected"), [(1 << 40, [256 << 20]), (32 << 20, [32 << 20]), (0, [])])
def test_the_trim_threshold_is_never_set_without_the_mmap_one(monkeypatch, limit, expected):
    accepted = {-1: [], -3: []}

    def mallopt(parameter, value):
        if parameter == -3 and value > limit:
            return 0
        accepted[parameter].append(value)
        return 1

    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    keep_freed_memory()
    assert accepted[-3] == expected and len(accepted[-1]) == len(expected)


@pytest.mark.parametrize("name", ["a\r=1+3", "a\n=1+3", "a;=1+3", "\t=1+3", " +1", 'a;"=1', "a\u2028@x"])
@pytest.mark.parametrize("separator", ",;")
def test_no_cell_starts_a_formula(name, separator):
    lines = to_csv([{"id": 1, "name": name}]).splitlines()
    cells = [cell for line in csv.reader(lines, delimiter=separator) for cell in line]
    assert len(lines) == 2 and not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


def test_escapes_in_names_never_reach_the_terminal(cli, tmp_path):
    name = "a\x1b]0;title\x07\x9b2J"
    data = write_layout(tmp_path / "set", "coco", [name], [[(name, 4, 4, 30, 30), (name, 50, 40, 90, 90)]] * 6)
    weights = tmp_path / "run\x1b[31m/best.pt"
    photo, broken = put(tmp_path / "\x1b[2J.png", picture()), put(tmp_path / "\x1b[1A.png", "broken")
    for words in (
        ["train", "--data", data, "--out", weights.parent, *QUICK],
        ["predict", "--weights", weights, photo, broken, "--conf", 0],
        ["evaluate", "--weights", weights, "--data", data],
        ["check-data", "--data", data],
    ):
        text = cli(*words)[1]
        assert "title" in text and not set(text) & set("\x1b\x07\x9b")

import logging
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes run side by side

import pytest
import torch
from filelock import FileLock

import detector
from detector import cli as command_line
from examples.shapes import make_shapes
from tests.helpers import REAL_DATA, TINY, call_in


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)
    yield
    log = logging.getLogger("detector")
    log.handlers, log.propagate = [], True


@pytest.fixture
def packing(monkeypatch):
    """Pack convolutions on any x86 CPU, also where that is slower, so that the path is tested."""
    works = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    monkeypatch.setattr("detector.engine.fast.packed.packing_pays", lambda: works)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("DETECTOR_TEST_DATA is not there")
    return REAL_DATA


@pytest.fixture(scope="session")
def few_shapes(tmp_path_factory):
    return make_shapes(tmp_path_factory.mktemp("few"), 12, 4, (64, 48))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small model that really finds shapes, and its dataset. Test processes share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            make_shapes(folder / "data", 240, 16, (128, 96))
            detector.train(folder / "data", folder / "run", overrides=TINY, epochs=10, imgsz=128, batch=8, device="cpu")
    return folder / "run/best.pt", folder / "data"


@pytest.fixture(scope="module")
def second_device():
    """Calls a function in a process that has the device `pretend`. Returns its result and the device's `Tally`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def call(function, *arguments, most_images=None):
            return pool.submit(call_in, "tests.second_device", "tallied", function, arguments, most_images).result()

        yield call


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its exit code and all that it printed."""

    def call(*words):
        try:
            code = command_line.main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return call

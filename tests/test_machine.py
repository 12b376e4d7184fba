"""Limits and faults of machines that the tests don't run on, from what their files and libraries would say."""

import gc
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import detector
from detector import UserError, hardware, machine
from detector.deploy import exporters
from detector.engine.cuda_graphs import Graphed
from detector.engine.info import ModelInfo
from detector.engine.runtimes import TensorRtRuntime
from tests.helpers import QUICK, put

GB = 1 << 30


@pytest.mark.parametrize(
    ("groups", "files", "variables", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, {}, (64, 512)),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 12 * GB}, {}, (3, 12)),  # Docker
        ("0::/job/step", {"job/memory.max": 8 * GB, "job/step/memory.max": "max"}, {}, (64, 8)),
        (
            "4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
            | {"memory/memory.limit_in_bytes": 13 * GB},
            {},
            (2, 13),
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, {}, (64, 512)),
        ("", {}, {"SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_CPU": "2048"}, (4, 8)),
        ("", {}, {"SLURM_MEM_PER_NODE": "16384"}, (64, 16)),
        ("", {}, {"SLURM_MEM_PER_NODE": "0"}, (64, 512)),
    ],
)
def test_cores_and_memory_keep_to_a_containers_or_a_jobs_limits(
    monkeypatch, tmp_path, groups, files, variables, expected
):
    for name, content in files.items():
        put(tmp_path / name, f"{content}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", put(tmp_path / "own", groups))
    monkeypatch.setattr(machine, "_ALL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GB))
    assert (machine.cores(), machine.memory() // GB) == expected


def test_a_gpu_that_pytorch_has_no_kernels_for(monkeypatch):
    failure = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", MagicMock(side_effect=failure))
    answers = {
        "device_count": 1,
        "get_device_capability": (6, 0),
        "get_arch_list": ["sm_75"],
        "get_device_name": "P100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, MagicMock(return_value=answer))
    hardware._check_kernels.cache_clear()
    with pytest.raises(UserError, match="built for sm_75, and the P100 is sm_60"):
        hardware.choose_device("0")


def test_mps_is_let_through_where_it_is_there(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(UserError, match="not available"):
        hardware.choose_device("mps")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert hardware.choose_precision("auto", hardware.choose_device("mps")) == torch.float32


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    capturing, collecting = [], []

    @contextmanager
    def capture(*_, **__):
        capturing.append(True)
        yield

    monkeypatch.setattr(torch, "cuda", MagicMock(graph=capture))
    monkeypatch.setattr("detector.engine.cuda_graphs._has_room", lambda: True)
    graphed = Graphed(lambda _: collecting.append((bool(capturing), gc.isenabled())), trusted=True)
    for _ in range(5):
        graphed(torch.zeros(1))
    assert collecting == [(False, True)] * 3 + [(True, False)] and gc.isenabled()


@pytest.mark.parametrize(
    ("function", "has_room", "replays"),
    [(torch.sin, True, 3), (torch.sin, False, 0), (lambda x: x * x.item(), True, 0)],
    ids=["plain", "cramped", "reading"],
)
def test_a_watched_function_is_replayed_only_if_it_can_be(monkeypatch, function, has_room, replays):
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    monkeypatch.setattr("detector.engine.cuda_graphs._has_room", lambda: has_room)
    graphed = Graphed(function, trusted=False)
    for _ in range(6):
        graphed(torch.ones(1))
    assert cuda.CUDAGraph.return_value.replay.call_count == replays


def test_tensorrt_builds_without_tf32_and_a_failed_run_is_an_error(monkeypatch, tmp_path):
    library, info = MagicMock(), ModelInfo(["a"], [64, 64])
    monkeypatch.setitem(sys.modules, "tensorrt", library)
    builder = library.Builder.return_value
    builder.build_serialized_network.return_value = b"engine"
    exporters.convert(put(tmp_path / "model.onnx", b""), info, tmp_path / "model.engine")
    builder.create_builder_config.return_value.clear_flag.assert_called_once_with(library.BuilderFlag.TF32)

    monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
    runtime = TensorRtRuntime(tmp_path / "model.engine", "cpu")
    runtime.context.get_tensor_shape.return_value, runtime.context.execute_async_v3.return_value = (1, 5, 84), False
    with pytest.raises(UserError, match="could not run"):
        runtime.run(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))


@pytest.mark.parametrize("lets_go", [True, False])
def test_files_that_windows_holds_open_do_not_end_a_run(monkeypatch, few_shapes, tmp_path, caplog, lets_go):
    refusals, replace = {"metrics.csv": 2 if lets_go else 9, "best.pt": 1}, os.replace

    def replace_unless_held(source, target):
        if refusals.get(target.name):
            refusals[target.name] -= 1
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_held)
    detector.train(few_shapes, tmp_path, overrides=[*QUICK, "train.epochs=3"])
    (table,) = tmp_path.glob("metrics*.csv")
    assert table.name == ("metrics.csv" if lets_go else "metrics-latest.csv") and table.read_text().count("\n") == 4
    assert caplog.text.count("Another program holds metrics.csv") == 1 and (tmp_path / "best.pt").exists()

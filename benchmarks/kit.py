"""The GPU checks on a machine with no network.

    python -m benchmarks.kit pack DATA    where there is a network: fills the folder gpu-kit
    python -m benchmarks.kit run          there: the CUDA tests, and then the GPU benchmarks

That machine needs torch, torchvision, OpenCV, matplotlib, tensorboard, psutil and pytest of its own.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / "gpu-kit"
WHEELS = ("omegaconf>=2.4", "msgspec", "pycocotools", "ultralytics==8.4.190", "ultralytics-thop")
STEPS = ("tests", "gpu", "gpu-accuracy")
_VOC_IMAGES = {"train": 800, "val": 16}


def pack(data: Path, python: str) -> None:
    import numpy as np
    import yaml

    from benchmarks.common import write_yolo
    from detector.data.dataset import Dataset

    KIT.mkdir()
    voc = Dataset(data / "voc")
    for part, count in _VOC_IMAGES.items():
        split = voc.split(part).with_classes(voc.classes())
        write_yolo(split.take(np.arange(len(split)) < count), KIT / "data/voc", part)
    described = {"train": "images/train", "val": "images/val", "names": list(voc.classes())}
    (KIT / "data/voc/data.yaml").write_text(yaml.safe_dump(described))
    shutil.copytree(data / "bccd", KIT / "data/bccd")
    (KIT / "data/weights").mkdir()
    shutil.copyfile(data / "weights/ultralytics-yolov8n-bccd.pt", KIT / "data/weights/ultralytics-yolov8n-bccd.pt")
    platforms = [f"--platform=manylinux{version}_x86_64" for version in ("_2_28", "_2_17", "2014")]
    wanted = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms, *WHEELS]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", KIT / "wheels", *wanted], check=True)
    print(f"{KIT} holds {sum(file.stat().st_size for file in KIT.rglob('*')) / 2**20:.0f} MiB.")


def run(steps: list[str], out: Path) -> int:
    """A step that fails doesn't stop the next."""
    with tempfile.TemporaryDirectory() as packages:
        for wheel in (KIT / "wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), packages]), "PYTHONUNBUFFERED": "1"}
        # Collecting the other tests would need packages that the kit doesn't have.
        tests = [file for file in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in file.read_text("utf-8")]
        failures = 0
        for step in steps:
            words = ["benchmarks", "--data", KIT / "data", "--out", out, step]
            if step == "tests":
                words = ["pytest", "-q", "-m", "cuda", *tests]
            failures += bool(
                subprocess.run([sys.executable, "-m", *map(str, words)], cwd=ROOT, env=environment).returncode
            )
    return failures


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kit")
    commands = parser.add_subparsers(dest="command", required=True)
    packing, running = commands.add_parser("pack"), commands.add_parser("run")
    packing.add_argument("data", type=Path, help="as for `make bench`")
    packing.add_argument("--python", default="3.12", help="the other machine's version")
    running.add_argument("--only", nargs="+", choices=STEPS, default=STEPS)
    running.add_argument("--out", type=Path, default=ROOT / "runs/benchmarks")
    arguments = parser.parse_args()
    if arguments.command == "run":
        return run(arguments.only, arguments.out.resolve())
    pack(arguments.data, arguments.python)
    return 0


if __name__ == "__main__":
    sys.exit(main())

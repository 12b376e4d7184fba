"""Tracking and counting, on made-up motion whose true counts are known."""

import csv
import json

import av
import cv2
import numpy as np
import pytest

import detector
from detector.engine.result import NamedDetections
from detector.tools.tracking import Tracking, Zones
from tests.helpers import put

pytest.importorskip("trackers")

# Each object's class, first frame, starting place and speed. A wall hides all from x = 190 to 230.
OBJECTS = [
    ("car", 0, (20, 40), (4, 0)),
    ("car", 25, (20, 40), (4, 0)),
    ("bus", 5, (380, 100), (-3, 0)),
    ("car", 10, (20, 300), (4, 0)),  # passes beyond the line's end
    ("person", 0, (100, 200), (0, 0)),  # stands on the second line
]


@pytest.mark.parametrize("seed", range(4))
def test_counts_with_occlusion_dropped_detections_and_a_flickering_class(seed):
    rng, ids = np.random.default_rng(seed), [set() for _ in OBJECTS]
    tracking = Tracking(
        Zones([[210, 0, 210, 250], [80, 200, 120, 200]], [[300, 20, 340, 60], [0, 150, 150, 150, 90, 260]])
    )
    for frame in range(130):
        rows = [("bus", [330, 200, 360, 230], 0.9, None)] if frame == 50 else []  # a false detection
        for index, (name, first, start, speed) in enumerate(OBJECTS):
            x, y = np.add(start, np.multiply(speed, frame - first)) + rng.normal(0, 0.7, 2)
            if frame >= first and 0 < x < 400 and not 190 < x < 230 and rng.random() > 0.15:
                score = 0.15 if rng.random() < 0.15 else 0.8
                rows.append((name if rng.random() > 0.1 else "van", [x - 18, y - 12, x + 18, y + 12], score, index))
        names, boxes, scores, owners = (list(column) for column in zip(*rows, strict=True)) if rows else ([],) * 4
        found = NamedDetections(np.reshape(boxes, (-1, 4)), np.float32(scores), np.zeros(len(rows), int), names)
        result = tracking.update(found, found.scores > 0.25)
        for box, track in zip(result.boxes.tolist(), result.tracks, strict=True):
            ids[owners[boxes.index(box)]].add(track)
        assert (result.scores > 0.25).all()

    assert list(map(len, ids)) == [1] * 5 and len(set.union(*ids)) == 5
    counts = tracking.counts()
    jitter = counts.pop("crossed line 2 upwards") + counts.pop("crossed line 2 downwards")
    assert counts == {
        "seen": {"car": 3, "bus": 1, "person": 1},
        "crossed line 1 rightwards": {"car": 2},
        "crossed line 1 leftwards": {"bus": 1},
        "entered region 1": {"car": 2},
        "entered region 2": {"person": 1},
    }
    assert not jitter


@pytest.mark.parametrize("line", [[0, 50, 99, 50], [99, 50, 0, 50], [50, 0, 50, 99], [50, 99, 50, 0]], ids=str)
def test_directions_are_as_on_the_screen(line):
    tracking = Tracking(Zones([line]))
    for step in range(20, 80, 2):
        found = NamedDetections(step + np.array([[-9.0, -9, 9, 9]]), np.ones(1), np.zeros(1, int), ["a"])
        tracking.update(found, np.ones(1, bool))
    way = "downwards" if line[1] == line[3] else "rightwards"
    assert [what for what, counts in tracking.counts().items() if counts] == ["seen", f"crossed line 1 {way}"]


def test_a_generated_video_through_the_command(cli, trained, tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, {"crf": "10"})
        stream.cctx.width, stream.cctx.height = 128, 96
        for frame in range(45):
            image = np.full((96, 128, 3), 70, np.uint8)
            if not 20 <= frame < 24:  # It is hidden as it crosses.
                cv2.circle(image, (20 + 2 * frame, 24), 14, (250, 60, 60), -1, cv2.LINE_AA)
            cv2.rectangle(image, (96 - 2 * frame, 58), (122 - 2 * frame, 84), (60, 250, 90), -1)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode(None))
    words = ["--track", "--line", 64, 0, 64, 96, "--region", 0, 50, 30, 96, "--json", tmp_path / "r.json"]
    code, text = cli("predict", "--weights", trained[0], tmp_path / "clip.mp4", "--out", tmp_path / "out", *words)
    table = csv.reader((tmp_path / "out/counts.csv").read_text("utf-8-sig").splitlines()[1:])
    assert code == 0 and "rightwards" in text and (tmp_path / "out/clip.mp4").exists()
    assert sorted(tuple(row[1:]) for row in table) == [
        ("crossed line 1 leftwards", "square", "1"),
        ("crossed line 1 rightwards", "circle", "1"),
        ("entered region 1", "square", "1"),
        ("seen", "circle", "1"),
        ("seen", "square", "1"),
    ]
    entries, mot = json.loads((tmp_path / "r.json").read_text()), np.loadtxt(tmp_path / "out/clip.txt", delimiter=",")
    assert mot.shape == (len(entries), 10) and {entry["track"] for entry in entries} == {1, 2} and len(entries) > 70
    first = entries[0]
    np.testing.assert_allclose(
        mot[0, :4], [first["frame"] + 1, first["track"], *np.add(first["box"][:2], 1)], atol=0.01
    )


@pytest.mark.parametrize("words", [["--line", 1, 2, 1, 2], ["--region", 1, 2, 3], ["--line", 0, 0.5, 1, 0.5]], ids=str)
def test_a_zone_that_cannot_be_meant(cli, trained, tmp_path, words):
    code, text = cli("predict", "--weights", trained[0], trained[1] / "images/val", "--out", tmp_path / "out", *words)
    assert code == 2 and words[0] in text and not (tmp_path / "out").exists()


def test_a_zone_outside_the_picture(cli, trained, tmp_path):
    words = [trained[1] / "images/val", "--out", tmp_path / "out", "--line", 2000, 0, 2000, 96]
    code, text = cli("predict", "--weights", trained[0], *words)
    assert code == 2 and "128×96" in text


def test_numbered_frames_are_tracked_in_order_even_from_a_shells_glob(cli, trained, tmp_path):
    for number in range(1, 13):
        put(tmp_path / f"frames/{number}.jpg", (trained[1] / "images/val/val0001.jpg").read_bytes())
    expected = [f"{number}.jpg" for number in range(1, 13)]
    assert [result.source for result in detector.load(trained[0])(tmp_path / "frames")] == expected
    words = [*sorted(tmp_path.glob("frames/*")), "--track", "--out", tmp_path / "out", "--json", tmp_path / "r.json"]
    assert cli("predict", "--weights", trained[0], *words)[0] == 0
    assert (
        list(dict.fromkeys(entry["image"] for entry in json.loads((tmp_path / "r.json").read_text()))) == expected[1:]
    )

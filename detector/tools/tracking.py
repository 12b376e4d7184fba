"""Following objects through a video, by the ByteTrack of the `trackers` package, and counting them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from detector.boxes import scale_about_centre
from detector.engine.result import NamedDetections
from detector.errors import UserError, require

LOWEST_TRACKED = 0.1  # A detection below the user's threshold starts no track, but down to here it can continue one.

_SURE, _UNSURE = 1.0, 0.5  # what the tracker is told, since it has one threshold for all classes
_SAME_OBJECT_IOU = 0.8  # Two classes on one spot are one object.
_LOST_SECONDS = 2
_SETTLING_FRAMES = 3  # Until it has been seen this often, a track is not counted.
_MIDDLE = 1 / 3  # of a box's sides
_USUAL_FPS = 30
_ZONE_COLOUR = (255, 255, 0)


class Zones(NamedTuple):
    """Where to count, each as x and y in turn, in the video's pixels."""

    lines: Sequence[Sequence[float]] = ()
    regions: Sequence[Sequence[float]] = ()

    def check(self) -> None:
        require("trackers", "track")
        if any(not np.isfinite(own).all() or np.abs(own).max() > 1e6 for own in (*self.lines, *self.regions)):
            raise UserError("--line and --region take places in pixels.")
        if any(len(line) != 4 or line[:2] == line[2:] for line in self.lines):
            raise UserError("--line takes two different points: X1 Y1 X2 Y2.")
        if any(len(region) < 4 or len(region) % 2 for region in self.regions):
            raise UserError("--region takes a rectangle's two corners, or a polygon's points: X1 Y1 X2 Y2 ...")
        if any(np.abs(own).max() <= 1 for own in (*self.lines, *self.regions)):
            raise UserError("--line and --region are in pixels, and not in shares of the picture.")


class Tracking:
    """The tracks of one video. An object is where its box's centre is, and of the class that it was given most."""

    def __init__(self, zones: Zones, fps: float = _USUAL_FPS) -> None:
        trackers, supervision = require("trackers", "track"), require("supervision", "track")
        self.tracker = trackers.ByteTrackTracker(lost_track_buffer=_LOST_SECONDS * _USUAL_FPS, frame_rate=fps)
        settings = {"minimum_crossing_threshold": 2, "max_absent_frames": max(round(_LOST_SECONDS * fps), 2) + 1}
        ends = [(supervision.Point(*own[:2]), supervision.Point(*own[2:])) for own in zones.lines]
        # Each zone has beside it the tracks that it has counted: a line in one direction and in the other.
        self.lines = [(supervision.LineZone(start, end, **settings), list[int](), list[int]()) for start, end in ends]
        centre = [supervision.Position.CENTER]
        self.regions = [(supervision.PolygonZone(_polygon(own), centre), set[int]()) for own in zones.regions]
        self.outlines = [np.reshape(own, (2, 2)) for own in zones.lines] + list(map(_polygon, zones.regions))

        self.sightings: dict[int, Counter[str]] = defaultdict(Counter)  # by track
        self.events: dict[str, Collection[int]] = {}  # the same tracks, by the name of their count
        for number, (line, (_, inwards, outwards)) in enumerate(zip(zones.lines, self.lines, strict=True), 1):
            way_in, way_out = _ways(line)
            self.events |= {f"crossed line {number} {way_in}": inwards, f"crossed line {number} {way_out}": outwards}
        self.events |= {f"entered region {number}": tracks for number, (_, tracks) in enumerate(self.regions, 1)}
        self.mot_lines: list[str] = []
        self.frames = 0

    def update(self, found: NamedDetections, is_sure: np.ndarray) -> NamedDetections:
        """Of the next frame's detections, those that are sure and belong to a track. A track's first has no id yet."""
        if not self.frames and found.image is not None:
            self._check_zones(*found.image.shape[:2])
        self.frames += 1
        detections = found.to_supervision()
        detections.data["row"] = np.arange(len(found))
        detections = detections.with_nms(_SAME_OBJECT_IOU, class_agnostic=True)
        detections.confidence = np.where(is_sure[detections.data["row"]], _SURE, _UNSURE)
        tracked = self.tracker.update(detections)
        tracked = tracked[tracked.tracker_id >= 0]
        tracked.tracker_id = tracked.tracker_id + 1  # MOTChallenge counts from 1.
        self._note_events(tracked)

        ids = np.zeros(len(found), np.int64)
        ids[tracked.data.get("row", np.zeros(0, int))] = tracked.tracker_id
        result = replace(found, tracks=ids)[is_sure & (ids > 0)]
        for entry in result:
            self.sightings[entry["track"]][entry["class"]] += 1
            x1, y1, x2, y2 = entry["box"]
            box = f"{x1 + 1:.2f},{y1 + 1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
            self.mot_lines.append(f"{self.frames},{entry['track']},{box},{entry['score']:.4f},-1,-1,-1\n")
        return result

    def _note_events(self, tracked: Any) -> None:
        # The middle of a box must clear a line, or an object that stands on it would cross with every wobble.
        middles = replace(tracked, xyxy=scale_about_centre(torch.from_numpy(tracked.xyxy), _MIDDLE).numpy())
        for line, inwards, outwards in self.lines:
            went_in, went_out = line.trigger(middles)
            inwards += tracked.tracker_id[went_in].tolist()
            outwards += tracked.tracker_id[went_out].tolist()
        for region, entered in self.regions:
            entered.update(tracked.tracker_id[region.trigger(tracked)].tolist())

    def _check_zones(self, height: int, width: int) -> None:
        for outline in self.outlines:
            if (outline.min(0) >= (width, height)).any() or (outline.max(0) < 0).any():
                raise UserError(f"A --line or --region lies outside the picture, which is {width}×{height} pixels.")

    def counts(self) -> dict[str, Counter[str]]:
        """For each thing that is counted, how many of each class."""
        classes = {
            track: names.most_common(1)[0][0]
            for track, names in self.sightings.items()
            if names.total() >= _SETTLING_FRAMES
        }
        counted = {"seen": list(classes), **self.events}
        return {what: Counter(classes[own] for own in tracks if own in classes) for what, tracks in counted.items()}

    def draw_zones(self, image: np.ndarray) -> np.ndarray:
        outlines = [outline.round().astype(np.int32) for outline in self.outlines]
        return cv2.polylines(image, outlines, True, _ZONE_COLOUR, max(max(image.shape) // 400, 1))


def _polygon(numbers: Sequence[float]) -> np.ndarray:
    if len(numbers) == 4:
        x1, y1, x2, y2 = numbers
        numbers = [x1, y1, x2, y1, x2, y2, x1, y2]
    return np.reshape(numbers, (-1, 2)).round().astype(np.int64)


def _ways(line: Sequence[float]) -> tuple[str, str]:
    """What `LineZone` calls in and out, as they look on the screen."""
    dx, dy = line[2] - line[0], line[3] - line[1]
    if abs(dx) >= abs(dy):
        return ("upwards", "downwards") if dx > 0 else ("downwards", "upwards")
    return ("rightwards", "leftwards") if dy > 0 else ("leftwards", "rightwards")

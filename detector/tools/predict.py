"""`predict`: streaming sources through a predictor, into all that the user has asked to save."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from tqdm import tqdm

from detector import log
from detector.data.images import encode_image
from detector.engine.confidence import NEVER
from detector.engine.predictor import Predictor
from detector.engine.result import NamedDetections
from detector.engine.sources import Source, by_number
from detector.errors import BadFile, UserError, abridge, check_name
from detector.files import numbered_folder, write_bytes, write_text
from detector.outputs import check_outputs
from detector.report.tables import to_text, write_csv
from detector.text import one_line
from detector.tools.crops import Cropper
from detector.tools.labelling import DOUBTS, FORMATS, LOWEST_DOUBTFUL, Labeller, refuse_existing_labels
from detector.tools.predict_outputs import drawing_paths, mot_paths, refuse_writing_among, writing_json
from detector.tools.tracking import LOWEST_TRACKED, Tracking, Zones

_COUNTS = "counts.csv"


def predict(
    predictor: Predictor,
    sources: Sequence[Source],
    json_file: Path | None = None,
    out: Path | None = None,
    save: Sequence[str] = (),
    zones: Zones | None = None,
    overwrite: bool = False,
) -> None:
    """With `zones`, even empty ones, objects are tracked. A broken source is reported, and the rest go on."""
    for what in save:
        check_name("thing to save", what, ("pictures", "crops", *FORMATS))
    files = [str(source.place) for source in sources if source.is_file]
    formats = [format for format in FORMATS if format in save]
    if zones is not None:
        zones.check()
        # A folder's frames must come together and in order, and a shell's glob puts 10.jpg before 2.jpg.
        sources = sorted(sources, key=lambda own: (Path(str(own.place)).parent, by_number(str(own.place))))
    check_outputs([json_file], files, overwrite)
    lists_each = not (out or json_file)
    if out:
        refuse_writing_among(out, files)
    elif save or zones is not None or not json_file:
        refuse_writing_among(Path("runs/predict"), [])
        out = numbered_folder("predict")
    if out and formats:
        refuse_existing_labels(out)

    job = _Job(predictor, zones, lists_each)
    outputs = [json_file]
    if out and ("pictures" in save or not save):
        job.drawn = drawing_paths(out / "pictures" if formats else out, sources, overwrite)
    if out and zones is not None:
        job.mot_files = mot_paths(out / "tracks" if formats else out, sources)
        outputs += [*dict.fromkeys(job.mot_files.values()), out / _COUNTS]
    if out and "crops" in save:
        refuse_existing_labels(out / "crops")
        job.cropper = Cropper(out / "crops")
    check_outputs([*outputs, *job.drawn.values()], files, overwrite)

    with ExitStack() as stack:
        if json_file:
            job.add_to_json = stack.enter_context(writing_json(json_file))
        if out and formats:
            job.labeller = stack.enter_context(closing(Labeller(out, formats, predictor.classes)))
        if out and zones is not None:
            stack.callback(job.write_counts, out / _COUNTS)
        job.run(sources)
    log.info("Found %s in %s pictures.", one_line(_tally(job.found)), f"{job.pictures:,}")
    if job.labeller and job.labeller.pictures:
        least_sure = sorted(job.labeller.pictures, key=lambda own: -own.doubt)
        log.info("Check these first: %s. %s ranks all.", abridge([own.file.name for own in least_sure[:5]]), DOUBTS)
    if out:
        log.info("Wrote to %s", out)
    if job.failures:
        raise UserError(f"{job.failures} of {len(sources)} sources failed; the others were processed.")


class _Job:
    """Hands each result to whichever outputs it has been given."""

    def __init__(self, predictor: Predictor, zones: Zones | None, lists_each: bool) -> None:
        self.predictor, self.zones, self.lists_each = predictor, zones, lists_each
        self.drawn: dict[Source, Path] = {}
        self.mot_files: dict[Source, Path] = {}
        self.add_to_json: Callable[[NamedDetections], None] | None = None
        self.labeller: Labeller | None = None
        self.cropper: Cropper | None = None
        self.found, self.pictures, self.failures = Counter[str](), 0, 0
        self.counted: list[dict[str, object]] = []
        self.limits = np.broadcast_to(predictor.selecting().confidence, len(predictor.classes)).astype(np.float32)

    def run(self, sources: Sequence[Source]) -> None:
        # Tracking, and the list of doubts, also have a use for detections that are too unsure to report.
        lowest = min(LOWEST_DOUBTFUL if self.labeller else NEVER, NEVER if self.zones is None else LOWEST_TRACKED)
        lowered = np.where(self.limits < NEVER, self.limits.clip(max=lowest), NEVER)
        self.selection = replace(self.predictor.selection, confidence=tuple(lowered.tolist()))

        images = [source for source in sources if not source.is_video]
        for _, group in groupby(images, self.mot_files.get):
            self._run_images(list(group))
        for video in (source for source in sources if source.is_video):
            try:
                self._run_video(video)
            except BadFile as error:
                self._fail(error)

    def _run_images(self, sources: list[Source]) -> None:
        """When objects are tracked, a folder's pictures are the frames of one video."""
        results = self.predictor.of_images(sources, self.selection)
        with self._tracking(sources[0]) as tracking:
            for source, found in tqdm(results, "images", len(sources), leave=False, disable=None):
                if isinstance(found, BadFile):
                    self._fail(found)
                    continue
                result = self._take(source, found, tracking)
                if self.lists_each:
                    tqdm.write(one_line(f"{source.name}: {_tally(Counter(result.names))}"))
                if path := self.drawn.get(source):
                    write_bytes(path, encode_image(_draw(result, tracking, result.image), path.suffix))

    def _run_video(self, source: Source) -> None:
        from detector.report.video import writing_video  # This loads FFmpeg, which still images have no need of.

        path, tracking = self.drawn.get(source), None
        with writing_video(path) if path else nullcontext() as write, ExitStack() as stack:
            for frame, found in self.predictor.of_video(source, self.selection):
                if found.frame == 0:
                    tracking = stack.enter_context(self._tracking(source, fps=1 / frame.duration))
                result = self._take(source, found, tracking)
                if write:
                    write(frame, partial(_draw, result, tracking))

    def _take(self, source: Source, found: NamedDetections, tracking: Tracking | None) -> NamedDetections:
        """Save what there is to save of a picture, other than its drawing. Returns the detections to report."""
        is_sure = found.scores > self.limits[found.classes]
        result = tracking.update(found, is_sure) if tracking else found[is_sure]
        if self.add_to_json:
            self.add_to_json(result)
        if self.labeller:
            self.labeller.add(source, found[is_sure], found.scores)
        if self.cropper:
            self.cropper.add(result)
        self.found.update(result.names)
        self.pictures += 1
        return result

    @contextmanager
    def _tracking(self, source: Source, **settings: float) -> Iterator[Tracking | None]:
        """The tracks so far are kept if the video breaks off, or the user does."""
        if self.zones is None:
            yield None
            return
        tracking, path = Tracking(self.zones, **settings), self.mot_files[source]
        try:
            yield tracking
        finally:
            write_text(path, "".join(tracking.mot_lines))
            for what, by_class in tracking.counts().items():
                numbers = by_class.most_common() or [("", 0)]
                self.counted += [
                    {"video": path.stem, "counted": what, "class": name, "objects": n} for name, n in numbers
                ]

    def write_counts(self, path: Path) -> None:
        if self.counted:
            write_csv(path, self.counted)
            log.info("%s", to_text(self.counted))

    def _fail(self, error: BadFile) -> None:
        log.error("%s", error)
        self.failures += 1


def _draw(result: NamedDetections, tracking: Tracking | None, image: np.ndarray | None) -> np.ndarray:
    drawn = result.draw(image)
    return tracking.draw_zones(drawn) if tracking else drawn


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.most_common()) or "nothing"

"""YOLO26's head, which has no bins and needs no NMS."""

from detector.boxes import decode_distances
from detector.model.heads import DecoupledHead
from detector.registry import register
from detector.structures import Candidates, Features, Predictions, TwoBranches


@register("head", "distances", replaceable=True)
class DistanceHead(DecoupledHead):
    """One of YOLO26's two branches. It gives each side's distance directly, and its class branch is separable."""

    loss_name = "distances"

    def __init__(self, channels: dict[str, int], classes: int, class_width: int = 0, box_width: int = 0) -> None:
        finest = next(iter(channels.values()))
        super().__init__(channels, classes, 1, class_width, box_width or max(finest // 4, 16), depthwise=True)

    def decode(self, predictions: Predictions) -> Candidates:
        boxes = decode_distances(predictions.box_logits, predictions.points, predictions.strides)
        return Candidates(boxes, predictions.class_logits.float().sigmoid())


@register("head", "dual", replaceable=True)
class DualHead(DistanceHead):
    """YOLO26's head. One branch trains the features, and its twin, `one`, learns to find each object only once."""

    loss_name = "dual"
    needs_nms = False

    def __init__(self, channels: dict[str, int], classes: int, class_width: int = 0, box_width: int = 0) -> None:
        super().__init__(channels, classes, class_width, box_width)
        self.one = DistanceHead(channels, classes, class_width, box_width)

    def forward(self, features: Features) -> TwoBranches:  # type: ignore[override]
        # The twin's sparse targets would only disturb the features, so its gradient stops here.
        detached = {level: x.detach() for level, x in features.items()}
        return TwoBranches(super().forward(features), self.one(detached))

    def decode(self, predictions: TwoBranches) -> Candidates:  # type: ignore[override]
        return self.one.decode(predictions.one)

    def detect(self, features: Features) -> Candidates:
        return self.one.detect(features)

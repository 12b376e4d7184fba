"""A head that needs no NMS: a one-to-one branch, trained beside the usual one (YOLOv10, Wang et al. 2024).

Try it with: --plugin examples/one_to_one_head.py model.head=one_to_one
"""

from dataclasses import replace

from torch import nn

from detector import register
from detector.loss.branch import DistributionLoss, Normaliser
from detector.model.heads import DecoupledHead
from detector.schema import LossConfig
from detector.structures import Assignment, Candidates, Features, Targets, Terms, TwoBranches


@register("head", "one_to_one")
class OneToOneHead(DecoupledHead):
    """The usual branch keeps its names, so YOLOv8's trained weights fit it. The other starts afresh."""

    loss_name = "one_to_one"
    needs_nms = False

    def __init__(self, channels: dict[str, int], classes: int, bins: int = 16, class_width: int = 0) -> None:
        super().__init__(channels, classes, bins, class_width)
        self.one = DecoupledHead(channels, classes, bins, class_width)

    def forward(self, features: Features) -> TwoBranches:  # type: ignore[override]
        # The one-to-one branch's sparse targets would only disturb the features, so its gradient stops here.
        detached = {level: x.detach() for level, x in features.items()}
        return TwoBranches(super().forward(features), self.one(detached))

    def decode(self, predictions: TwoBranches) -> Candidates:
        return self.one.decode(predictions.one)

    def detect(self, features: Features) -> Candidates:
        return self.one.detect(features)


@register("head_loss", "one_to_one")
class OneToOneLoss(nn.Module):
    """The usual loss on each branch. The second's assigner keeps one point for each box."""

    def __init__(self, config: LossConfig, normaliser: Normaliser) -> None:
        super().__init__()
        self.many = DistributionLoss(config, normaliser)
        self.one = DistributionLoss(replace(config, assigner={"type": "task_aligned", "top_k": 1}), normaliser)

    def forward(self, predictions: TwoBranches, targets: Targets, size: tuple[int, int]) -> tuple[Terms, Assignment]:
        terms, assignment = self.many(predictions.many, targets, size)
        one_terms, _ = self.one(predictions.one, targets, size)
        return terms | {f"one_{name}": value for name, value in one_terms.items()}, assignment

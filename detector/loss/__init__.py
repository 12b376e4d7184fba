"""The training loss. Importing the package registers the box losses and the assigner."""

from detector.loss import assigner, iou
from detector.loss.criterion import Criterion
from detector.loss.targets import pack_targets

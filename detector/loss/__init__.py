"""Predictions and labels to named terms. Importing the package registers the losses and the assigner.

`criterion.py` gathers the terms, and says how to add one. `branch.py` computes YOLOv8's three. `targets.py` and then
`assigner.py` decide which points answer for which box.
"""

from detector.loss import assigner, branch, dual, iou, overlap
from detector.loss.criterion import Criterion
from detector.loss.targets import pack_targets, packer

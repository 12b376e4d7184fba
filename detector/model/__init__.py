"""Images to predictions. Importing the package registers the backbones, necks and heads."""

from detector.model import backbone, dual_head, heads, neck, timm_backbone
from detector.model.extended import build_model
from detector.model.network import Detector, to_input

"""The network. Importing the package registers the backbones, necks and heads."""

from detector.model import backbone, heads, neck
from detector.model.extended import build_model
from detector.model.network import Detector, to_input

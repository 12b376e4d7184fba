"""Building blocks. Importing the package registers them for the model's slots."""

from detector.blocks import aspp, c3k2, coordinate, dysample, eca, joins, psa, se, upsampling
from detector.blocks.c2f import Bottleneck, C2f
from detector.blocks.cbam import CBAM
from detector.blocks.conv import Conv
from detector.blocks.deformable import DeformableConv
from detector.blocks.ghost import GhostConv
from detector.blocks.lawds import LAWDS
from detector.blocks.sppf import SPPF

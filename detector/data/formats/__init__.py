"""Dataset readers. Each takes a path, and returns a `Layout` if it recognises what is there.

They are tried from the last registered to the first, so a plugin's reader comes before these.
"""

# isort: off
from detector.data.formats import yolo, kitti, coco, voc

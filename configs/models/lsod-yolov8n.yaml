# LSOD-YOLOv8: LAWDS in the backbone, P2 with the shared head, and WIMIoU.
extends: [yolov8n-lawds-backbone, yolov8n-p2-lscsbd]
loss:
  iou: {type: wimiou, ratio: 0.7}

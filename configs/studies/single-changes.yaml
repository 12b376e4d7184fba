title: Each change of both papers, alone
recipe: recipes/default
variants:
  YOLOv8n:
    config: yolov8n
  P2:
    config: yolov8n-p2
  C2f-DCNv2:
    config: yolov8n-dcn
  CBAM:
    config: yolov8n-cbam
  GhostConv:
    config: yolov8n-ghost
  LAWDS:
    config: yolov8n-lawds-backbone
  P2-LSCSBD:
    config: yolov8n-p2-lscsbd
  WIMIoU:
    config: yolov8n
    overrides: [loss.iou=wimiou]

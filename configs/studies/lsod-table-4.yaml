title: LSOD-YOLOv8, Table 4, each combination of its three changes
recipe: recipes/lsod
variants:
  YOLOv8n:
    config: yolov8n
    published: {precision: 84.9, recall: 80.3, map50: 82.9, map: 51.3, parameters: 3.011}
  LAWDS:
    config: yolov8n-lawds-backbone
    published: {precision: 86.6, recall: 79.6, map50: 83.6, map: 50.6, parameters: 2.733}
  P2-LSCSBD:
    config: yolov8n-p2-lscsbd
    published: {precision: 86.7, recall: 79.9, map50: 84.8, map: 53.8, parameters: 2.927}
  WIMIoU:
    config: yolov8n
    overrides: [loss.iou=wimiou]
    published: {precision: 87.7, recall: 79.9, map50: 84.1, map: 51.6, parameters: 3.011}
  LAWDS + P2-LSCSBD:
    config: [yolov8n-lawds-backbone, yolov8n-p2-lscsbd]
    published: {precision: 85.6, recall: 79.8, map50: 85.1, map: 52.6, parameters: 2.141}
  LAWDS + WIMIoU:
    config: yolov8n-lawds-backbone
    overrides: [loss.iou=wimiou]
    published: {precision: 86.9, recall: 81.0, map50: 84.7, map: 51.3, parameters: 2.367}
  P2-LSCSBD + WIMIoU:
    config: yolov8n-p2-lscsbd
    overrides: [loss.iou=wimiou]
    published: {precision: 85.1, recall: 82.0, map50: 85.6, map: 53.5, parameters: 2.420}
  LSOD-YOLOv8:
    config: lsod-yolov8n
    published: {precision: 86.8, recall: 80.5, map50: 85.7, map: 53.5, parameters: 2.141}

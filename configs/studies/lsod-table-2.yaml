title: LSOD-YOLOv8, Table 2, where LAWDS goes
recipe: recipes/lsod
variants:
  YOLOv8n:
    config: yolov8n
    published: {precision: 84.9, recall: 80.3, map50: 82.9, map: 51.3, parameters: 3.011, gflops: 8.2}
  LAWDS everywhere:
    config: yolov8n-lawds-all
    published: {precision: 86.6, recall: 78.4, map50: 83.7, map: 51.6, parameters: 2.681, gflops: 8.1}
  LAWDS in the neck:
    config: yolov8n-lawds-neck
    published: {precision: 87.1, recall: 78.2, map50: 83.1, map: 51.6, parameters: 2.959, gflops: 8.3}
  LAWDS in the backbone:
    config: yolov8n-lawds-backbone
    published: {precision: 86.6, recall: 79.6, map50: 83.6, map: 50.6, parameters: 2.733, gflops: 8.0}

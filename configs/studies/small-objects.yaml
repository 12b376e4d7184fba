title: Both papers' models, beside YOLOv8n at the same size and at the same latency
recipe: recipes/default
variants:
  YOLOv8n:
    config: yolov8n
  YOLOv8n at 448 px:  # On a CPU this takes about as long as either of the next two at --imgsz 320.
    config: yolov8n
    overrides: [train.imgsz=448]
  Enhanced YOLOv8n:
    config: enhanced-yolov8n
  LSOD-YOLOv8:
    config: lsod-yolov8n

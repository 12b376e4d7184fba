title: The baseline and both papers' full models
recipe: recipes/default
variants:
  YOLOv8n:
    config: yolov8n
  Enhanced YOLOv8n:
    config: enhanced-yolov8n
  LSOD-YOLOv8:
    config: lsod-yolov8n

title: Enhanced YOLOv8n, Table 10, KITTI
recipe: recipes/enhanced
variants:
  YOLOv8n:
    config: yolov8n
    published: {map50: 91.8, map: 69.6, parameters: 3.2}
  Enhanced YOLOv8n:
    config: enhanced-yolov8n
    published: {map50: 92.6, map: 70.9, parameters: 2.9}

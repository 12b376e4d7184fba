title: Enhanced YOLOv8n, Table 9, each change alone on VOC
recipe: recipes/enhanced
variants:
  YOLOv8n:
    config: yolov8n
    published: {precision: 82.4, recall: 75.9, map50: 83.6, map: 63.5, parameters: 3.20, gflops: 8.9}
  P2:
    config: yolov8n-p2
    published: {precision: 82.1, recall: 76.7, map50: 83.8, map: 63.9, parameters: 2.92, gflops: 12.2}
  C2f-DCNv2:
    config: yolov8n-dcn
    published: {precision: 83.3, recall: 76.3, map50: 84.1, map: 64.1, parameters: 3.62, gflops: 8.7}
  CBAM:
    config: yolov8n-cbam
    published: {precision: 81.8, recall: 76.8, map50: 83.8, map: 63.8, parameters: 3.23, gflops: 9.0}
  GhostConv:
    config: yolov8n-ghost
    published: {precision: 82.9, recall: 74.7, map50: 83.0, map: 63.2, parameters: 2.91, gflops: 7.9}
  Enhanced YOLOv8n:
    config: enhanced-yolov8n
    published: {precision: 82.5, recall: 76.7, map50: 83.9, map: 64.4, parameters: 2.90, gflops: 11.9}

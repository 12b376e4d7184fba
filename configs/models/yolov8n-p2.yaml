# A fourth level, at stride 4, for small objects.
extends: yolov8n
model:
  levels: [p2, p3, p4, p5]

# Enhanced YOLOv8n: the four changes, and their slots in the two nodes that P2 adds.
extends: [yolov8n-p2, yolov8n-dcn, yolov8n-cbam, yolov8n-ghost]
model:
  neck:
    top_down:
      p2: {attention: cbam}
    bottom_up:
      p3: {down: ghost_conv, attention: cbam}

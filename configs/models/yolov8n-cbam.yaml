# CBAM at those of Enhanced YOLOv8n's places that exist without P2.
extends: yolov8n
model:
  neck:
    top_down:
      p3: {attention: cbam}
    bottom_up:
      p4: {attention: cbam}

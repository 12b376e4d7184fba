extends: yolov8n
model:
  neck:
    bottom_up:
      p4: {down: ghost_conv}
      p5: {down: ghost_conv}

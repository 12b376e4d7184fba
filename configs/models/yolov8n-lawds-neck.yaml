extends: yolov8n
model:
  neck:
    bottom_up:
      p4: {down: lawds}
      p5: {down: lawds}

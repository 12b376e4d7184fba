extends: yolov8n
model:
  backbone:
    p3: {down: lawds}
    p4: {down: lawds}
    p5: {down: lawds}

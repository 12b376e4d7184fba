extends: yolov8n
model:
  scale: {depth: 1.0, width: 1.25, max_channels: 512}

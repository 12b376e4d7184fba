extends: yolov8n
model:
  scale: {depth: 0.67, width: 0.75, max_channels: 768}

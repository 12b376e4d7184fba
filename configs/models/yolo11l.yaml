extends: yolo11m
model:
  scale: {depth: 0.67, width: 1.0, max_channels: 512}

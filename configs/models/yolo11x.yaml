extends: yolo11m
model:
  scale: {depth: 0.67, width: 1.5, max_channels: 512}

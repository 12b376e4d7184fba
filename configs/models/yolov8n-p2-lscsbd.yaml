extends: yolov8n-p2
model:
  head: {type: shared_conv, width: 64}

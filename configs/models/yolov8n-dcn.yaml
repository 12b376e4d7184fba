extends: yolov8n
model:
  backbone:
    p5: {block: c2f_dcn}

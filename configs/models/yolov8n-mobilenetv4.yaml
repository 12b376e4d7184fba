# YOLOv8n's neck and head on an ImageNet backbone whose weights are under the Apache 2.0 licence. It needs timm.
extends: yolov8n
model:
  backbone: {type: timm, name: mobilenetv4_conv_small.e2400_r224_in1k, pretrained: true}

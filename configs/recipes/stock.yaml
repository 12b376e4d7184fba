# YOLOv8's own SGD recipe, which both papers start from.
train:
  accumulate_to: 64
  clip_norm: 10.0
  norm_momentum: 0.03
  ema_span: 0
  ema_decay: 0.9999
  ema_ramp: 2000
optimizer: {type: sgd, lr: 0.01, momentum: 0.937, weight_decay: 0.0005}
finetune: {rate: 1, keep_statistics: false, memory: 0, fit_steps: 0}
schedule:
  warmup: 3
  hold: 0
  final_lr: 0.01
  mosaic_off: 10
  flips_off: 0
  sizes: [1.0]
  validate_every: 1
loss:
  assigner: {type: task_aligned, top_k: 10, alpha: 0.5, beta: 6.0}
  tiny_boxes: false
  p2_below: 0
  box_weight: 7.5
  class_weight: 0.5
  dfl_weight: 1.5
augment:
  mosaic: 1.0
  scale: 0.5
  translate: 0.1
  hue: 0.015
  saturation: 0.7
  value: 0.4
  flip_horizontal: 0.5
  min_box_side: 2.0
  widen_thin: false
  closing: {colour: 1, scale: 1}
scoring:
  multi_label: true

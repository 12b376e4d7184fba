# The default recipe. Every config starts from this file, and it lists every key.
# A span is a number of epochs, such as 3, or a share of the run, such as 5%. `5% or 3` is the longer of the two.
train:
  epochs: 100
  minutes: null         # a time budget for the whole command, in place of epochs
  batch: 16             # images in a step, over all processes
  imgsz: 640
  seed: 0
  device: auto          # cpu, cuda, cuda:1 ...
  workers: null         # loader processes; null chooses from the device and the cores
  precision: auto       # float32, bfloat16 or float16; auto takes the fastest that the device has
  compile: false        # torch.compile the model and the loss; auto does it for runs long enough to repay it
  cuda_graph: false     # replay the whole step as a CUDA graph
  paint_on_device: false  # keep the images on the device, and paint the batches there
  accumulate_to: 0      # sum gradients until they cover this many images
  clip_norm: 10.0
  norm_momentum: null   # of batch norm's running statistics; null leaves their smoothing to the average, if it is on
  ema_span: 0.08        # the average of weights and statistics reaches back this share of the steps so far,
  ema_decay: 0.9999     # or further once ema_decay × (1 − exp(−updates / ema_ramp)) is the slower decay
  ema_ramp: 2000
  freeze: []            # parts by name, such as [backbone] or [backbone.stem, backbone.p2]

optimizer: {type: muon, lr: 0.025, momentum: 0.9, weight_decay: 0.1, adam_lr: 0.02, steps: 3}

finetune:               # for a run that starts from weights; null is chosen from what they already know
  rate: null            # the share of the optimiser's step that carried-over tensors take; 1 is all of it
  keep_statistics: null # leave the statistics of carried-over batch norms as they are
  memory: null          # epochs in which a change to a carried-over tensor fades back to its start; 0 is never
  classes: {}           # a class of the dataset: the class of the weights that it starts from, such as {vehicle: car}

schedule:
  warmup: 3%            # span over which the learning rate rises from zero
  hold: 20%             # span from the start before it begins to fall
  final_lr: 0.01        # it falls linearly to this share of the peak
  mosaic_off: 20%       # span at the end with no mosaic and no extra augmentations
  flips_off: 50%        # span at the end with no flips, so that classes which mirror each other are learned
  sizes: [0.7, 0.7, 0.8, 1.0]   # shares of imgsz, each for an equal part of the run
  validate_every: null  # epochs; null waits until training has seen ten times the validation images
  patience: null        # stop after this many epochs without a better mAP

loss:
  assigner: {type: task_aligned, top_k: 10, alpha: 0.5, beta: 6.0}
  tiny_boxes: true      # a box that holds no anchor point takes the nearest
  box_weight: 7.5
  class_weight: 1.5
  dfl_weight: 1.5
  extra: []             # registered loss terms

augment:
  mosaic: 1.0           # probability
  scale: 0.5            # ± share
  translate: 0.1        # ± share of the side
  degrees: 0.0          # ± rotation
  hue: 0.015            # ± share of the colour circle
  saturation: 0.7       # ± gain
  value: 0.4            # ± gain
  flip_horizontal: 0.5  # probability
  flip_vertical: 0.0
  min_box_side: 1.0     # pixels; a box that ends up narrower is left out of that sample
  widen_thin: true      # or is widened to that, unless the sample's edge is what made it thin
  closing:              # the share of each that is left in the span schedule.mosaic_off
    colour: 0.0         # so that classes which differ only in hue, saturation or value are learned
    scale: 1.0
  extra: []             # registered augmentations, such as [{type: mixup, probability: 0.1}]

scoring:
  multi_label: false    # let a point give several classes; false scores what `predict` gives

data:
  train: null           # split names; null follows the split rules in docs/data.md
  val: null             # `holdout` sets a part of the training split aside
  holdout: 0.2          # the share set aside when there is no validation split
  split_rules: 2        # 1 holds out by the seed and removes no copies, as runs of format 1 do
  skip_broken: false    # leave out images with errors, rather than refuse to train
  store_gb: null        # memory for decoded images; null allows half the machine's

# The default recipe. Every config starts from this file, and it lists every key with its meaning.
# A span is a number of epochs, such as 3, or a share of the run, such as 5%. `5% or 3` is the longer of the two.
train:
  epochs: 100           # passes over the training images
  minutes: null         # a time budget for the whole command, in place of epochs
  batch: 16             # images in a step, over all processes
  imgsz: 640            # the longer side of the input, a multiple of 32
  seed: 0               # of the first weights, the order of images and the augmentation
  device: auto          # cpu, cuda, cuda:1, mps ...
  workers: null         # loader processes; null chooses from the device and the cores
  precision: auto       # float32, bfloat16 or float16; auto takes the fastest that the device has
  compile: false        # torch.compile the model and the loss; auto does it for runs long enough to repay it
  cuda_graph: false     # replay the whole step as a CUDA graph; null does so wherever that is known to change nothing
  paint_on_device: false  # keep the images on the device, and paint the batches there
  accumulate_to: 0      # sum gradients until they cover this many images
  clip_norm: 10.0       # the gradient is shortened to this length
  norm_momentum: null   # of batch norm's running statistics; null leaves their smoothing to the average, if it is on
  ema_span: 0.08        # the average of weights and statistics reaches back this share of the steps so far
  ema_decay: 0.9999     # the average's slowest decay
  ema_ramp: 2000        # updates; ema_decay × (1 − exp(−updates / ema_ramp)) is used once that is the slower decay
  freeze: []            # parts by name, such as [backbone] or [backbone.stem, backbone.p2]

optimizer: {type: muon, lr: 0.025, momentum: 0.9, weight_decay: 0.1, adam_lr: 0.02, steps: 3}  # with its options

finetune:               # for a run that starts from weights; null is chosen from what they already know
  rate: null            # the share of the optimiser's step that carried-over tensors take; 1 is all of it
  keep_statistics: null # leave the statistics of carried-over batch norms as they are
  memory: null          # epochs in which a change to a carried-over tensor fades back to its start; 0 is never
  classes: {}           # a class of the dataset: the class of the weights that it starts from, such as {vehicle: car}
  fit_steps: 400        # to fit each new part to the trained one in its place; 0 leaves new parts as initialised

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
  classes: bce          # the loss between a class score and its target
  weight_by_class: {}   # multiplies the class term of the classes that it names, such as {rare: 3}
  assigner: {type: task_aligned, top_k: 10, alpha: 0.5, beta: 6.0}  # chooses the points that learn each box
  tiny_boxes: true      # a box that holds no anchor point takes the nearest
  p2_below: 20          # P2 learns only boxes that hold fewer points than this on the other levels; 0 is all boxes
  box_weight: 7.5       # of the box term
  class_weight: 1.5     # of the class term
  dfl_weight: 1.5       # of the distribution focal term, or of the L1 term of a head with no bins
  extra: []             # registered loss terms

augment:
  mosaic: 1.0           # the probability that a sample is four images
  mosaic_pool: 256      # they come from this many neighbours in the epoch's order, which saves decoding; 0 is from all
  scale: 0.5            # the most that a sample grows or shrinks, as a share
  translate: 0.1        # the most that it moves, as a share of its side
  degrees: 0.0          # the most that it turns
  hue: 0.015            # the most that colours turn, as a share of the colour circle
  saturation: 0.7       # the most that saturation changes, as a share
  value: 0.4            # the most that brightness changes, as a share
  flip_horizontal: 0.5  # the probability of swapping left and right
  flip_vertical: 0.0    # the probability of swapping top and bottom
  min_box_side: 1.0     # pixels; a box that ends up narrower is left out of that sample
  widen_thin: true      # widen such a box instead, unless the sample's edge is what made it thin
  closing:              # for the span schedule.mosaic_off
    colour: 0.0         # the share of the colour changes left in that span; 0 lets classes differ by colour alone
    scale: 1.0          # the share of augment.scale left in that span
  extra: []             # registered augmentations, such as [{type: mixup, probability: 0.1}]

scoring:
  multi_label: false    # let a point give several classes; false scores what `predict` gives

data:
  train: null           # the split to train on; null follows the split rules in docs/data.md
  val: null             # the split to validate on; `holdout` sets a part of the training split aside
  holdout: 0.2          # the share set aside when there is no validation split
  split_rules: 2        # 1 holds out by the seed and removes no copies, as runs of format 1 do
  pixel_range: auto     # for images of over 8 bits, the [low, high] that become black and white; or per_image, top_bits
  skip_broken: false    # leave out images with errors, rather than refuse to train
  store_gb: null        # memory for decoded images; null allows half of what the process may use

# YOLOv8n. Every config starts from this file.
model:
  scale:
    depth: 0.33             # multiplies the number of bottlenecks in each block
    width: 0.25             # multiplies the number of channels
    max_channels: 1024      # the most channels, before that
  levels: [p3, p4, p5]      # the maps that the head reads: neighbours from p2 (stride 4) to p5 (stride 32)
  backbone: {type: csp}     # p2 to p5 each take the slots {down, block, attention}; then come sppf and attention
  neck: {type: pan}         # top_down.LEVEL takes {up, join, block, attention}; bottom_up.LEVEL has down for up
  head: {type: decoupled}   # turns the neck's maps into boxes and scores
  activation: silu          # follows the batch norm of each convolution
  added_classes: []         # how many classes each side branch finds; --keep-classes fills this in
loss:
  iou: ciou                 # the loss between a predicted box and its true one

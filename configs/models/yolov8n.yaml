# YOLOv8n. Every config starts from this file.
model:
  scale: {depth: 0.33, width: 0.25, max_channels: 1024}
  levels: [p3, p4, p5]
  backbone: {type: csp}       # p2 to p5 each take the slots {down, block, attention}
  neck: {type: pan}           # top_down.LEVEL takes {block, attention}; bottom_up.LEVEL takes all three
  head: {type: decoupled}
  added_classes: []           # how many classes each side branch finds; --keep-classes fills this in
loss:
  iou: ciou

extends: yolo11n
model:
  scale: {depth: 0.33, width: 1.0, max_channels: 512}
  backbone:
    p2: {block: {link: c3k}}
    p3: {block: {link: c3k}}
  neck:
    every: {block: {link: c3k}}

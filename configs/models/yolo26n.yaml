extends: yolo11n
model:
  backbone:
    sppf: {type: sppf, linear: true, residual: true}
  neck:
    every: {block: {link: c3k}}
    bottom_up:
      p5: {block: {link: attention, depth: 1}}
  head: {type: dual}

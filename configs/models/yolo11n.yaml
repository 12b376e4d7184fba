extends: yolov8n
model:
  backbone:
    depths: [3, 3, 3, 3]
    p2: {block: {type: c3k2, widen: 2}}
    p3: {block: {type: c3k2, widen: 2}}
    every: {block: {type: c3k2, link: c3k}}
    attention: c2psa
  neck:
    every: {block: {type: c3k2}}
    bottom_up:
      p5: {block: {type: c3k2, link: c3k}}
  head: {type: decoupled, depthwise: true}

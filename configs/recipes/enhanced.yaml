# The first paper's recipe. Its random erasing and cropping are left out: its framework applies them only to
# classifiers.
extends: stock
train: {epochs: 200, batch: 16, imgsz: 640}
schedule: {patience: 50}

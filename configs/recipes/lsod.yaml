# The second paper's recipe. It made rotated, flipped and brightened copies beforehand and gives no angles;
# here they are drawn as training goes, and the 15 degrees are our choice.
extends: stock
train: {epochs: 1000, batch: 16, imgsz: 640}
augment: {degrees: 15, flip_vertical: 0.5}

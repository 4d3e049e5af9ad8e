# Bi-Real-18 on ImageNet. It has not been trained to the end.
# qnet train imagenet_bireal18 data.path=FOLDER
model:
  depth: 18
  block: bireal
  stem: imagenet
data:
  size: 224
  augment:
    resized_crop: 0.08
    flip: true
train:
  epochs: 256
  batch_size: 256
  label_smoothing: 0.1
optimizer:
  name: adam
  lr: 0.001
schedule:
  name: linear

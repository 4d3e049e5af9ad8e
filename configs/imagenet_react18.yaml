# ReAct-18 on ImageNet: binary activations first, then binary weights too.
# It has not been trained to the end.
# qnet train imagenet_react18 data.path=FOLDER
extends: imagenet_bireal18
model:
  block: react
train:
  epochs: 120
optimizer:
  lr: 0.0005
stages:
  activations:
    model:
      weight_bits: 32
    optimizer:
      weight_decay: 0.00001
  weights: {}

# 1-bit ResNet-20 on CIFAR-10, taught by its float twin. It is too small to gain from more
# augmentation than crops and flips.
extends: cifar10_resnet20_float
model:
  block: react
  weight_bits: 1
  act_bits: 1
data:
  augment:
    cutout: 0
    mild_epochs: 0
train:
  epochs: 400
  batch_size: 1000
  label_smoothing: 0.0
  ema: 0.997
  eval_every: 100
optimizer:
  weight_decay: 0.02
  binary:
    lr: 0.04
stages:
  teacher:
    model: {block: basic, weight_bits: 32, act_bits: 32}
    train: {epochs: 50}
    optimizer: {weight_decay: 0.1}
  student:
    model: {inherit: false}
    train:
      distill: {teacher: teacher, temperature: 4}

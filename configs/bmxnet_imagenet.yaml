# The settings of BMXNet's ImageNet example. It has not been trained to the end.
# qnet train bmxnet_imagenet data.path=train.rec data.val_path=val.rec
model:
  depth: 18
  block: preact
  stem: imagenet
  weight_bits: 1
  act_bits: 1
  float_shortcuts: false
  pad_value: 1
data:
  size: 224
  augment:
    resized_crop: 0.08
    flip: true
train:
  epochs: 40
  batch_size: 32
optimizer:
  name: nadam
  lr: 0.01
  weight_decay: 0.0001
schedule:
  name: step
  milestones: [10, 20, 30]
  factor: 0.1

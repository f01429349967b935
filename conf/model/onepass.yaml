defaults:
  - /parts/training@_here_
  - _self_

name: onepass
epochs: 20
lr: 0.0015
weight_decay: 0.15
backbone: facebook/dinov2-small
finetune_backbone: false
image_size: 252  # larger photographs shrink to this long side
visual_scale: 0.3  # the weight of an object's appearance beside its label
members: 4  # independent networks, whose logits are averaged
width: 128  # of an object's state
pair_width: 64  # of a pair's state, in the context layers; a multiple of 4
layers: 2  # of context
dropout: 0.25
label_dropout: 0.05  # the share of objects whose label is hidden in training
label_noise: 0.7  # added to word vectors in training, as a share of their spread
jitter: 0.08  # of box corners in training, as a share of the box

# @package _global_
# Tables 1 and 2: no attention.
defaults:
  - lpga_paper
  - _self_

model:
  spatial_attention: false
  channel_attention: false

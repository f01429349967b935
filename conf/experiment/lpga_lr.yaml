# @package _global_
# Tables 1 and 2: language representations only.
defaults:
  - lpga_paper
  - _self_

model:
  position: false

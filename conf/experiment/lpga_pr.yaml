# @package _global_
# Tables 1 and 2: position representations only.
defaults:
  - lpga_paper
  - _self_

model:
  language: false

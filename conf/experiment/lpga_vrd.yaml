# @package _global_
# Table 1: Final Model.
defaults:
  - lpga_paper
  - _self_
  - override /data: vrd

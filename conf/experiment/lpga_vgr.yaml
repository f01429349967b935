# @package _global_
# Table 2: Final Model.
defaults:
  - lpga_paper
  - _self_
  - override /data: vgr

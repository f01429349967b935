# @package _global_
# Table V. The paper gives no separate schedule for this dataset.
defaults:
  - rvl_bert_paper
  - _self_
  - override /data: vg150

# @package _global_
# Table III. Its 55.55 is the metric of protocol top1.
defaults:
  - rvl_bert_paper
  - _self_
  - override /data: vrd

protocols: [top1, indexed, predicate]

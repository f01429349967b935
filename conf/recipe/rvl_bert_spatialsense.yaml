# @package _global_
# RVL-BERT's training on SpatialSense.
defaults:
  - rvl_bert_paper
  - /schedule/rvl_bert_paper_spatialsense

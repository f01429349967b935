# @package _global_
# Table II: Basic. It starts from text-only BERT, and loads only the ResNet from init=, to match the other rows.
defaults:
  - rvl_bert_vl
  - _self_

model:
  vl_knowledge: false
  init_parts: backbone

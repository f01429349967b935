# @package _global_
experiments: [rvl_bert_vg150]

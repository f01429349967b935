# @package _global_
experiments: [rvl_bert_basic, rvl_bert_vl, rvl_bert_vl_s, rvl_bert_paper]

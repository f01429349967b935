# @package _global_
experiments: [rvl_bert_bce, rvl_bert_paper, rvl_bert_add3, rvl_bert_add5, rvl_bert_add7]

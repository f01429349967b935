# @package _global_
split: test  # the split to evaluate: test, or val for tuning
protocols: null  # the evaluation protocols; null: the dataset's default
top: null  # the values of K in Recall@K; null: [20, 50, 100]
k: null  # the maximum number of predicates per pair; null: [1, all]
label: null  # the run's name in reports

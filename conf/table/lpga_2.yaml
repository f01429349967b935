# @package _global_
experiments: [lpga_baseline, lpga_lr, lpga_pr, lpga_paper]

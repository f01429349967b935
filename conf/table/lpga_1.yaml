# @package _global_
experiments: [lpga_baseline, lpga_spatial, lpga_channel, lpga_lr, lpga_pr, lpga_paper]

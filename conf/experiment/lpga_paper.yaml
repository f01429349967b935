# @package _global_
# LPGA's final model, on any dataset. It needs words.path=FILE. docs/lpga.md lists what the paper omits.
defaults:
  - override /model: lpga
  - override /recipe: lpga_paper

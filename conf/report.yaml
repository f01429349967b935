defaults:
  - parts/help
  - _self_
  - parts/report

runs: ???  # a directory with finished runs at any depth
output: null  # null: the same directory

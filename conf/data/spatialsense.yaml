defaults:
  - /parts/data@_here_
  - _self_

name: spatialsense
train_on_valid: false  # as the papers do; the last epoch is then kept

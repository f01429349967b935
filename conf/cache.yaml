defaults:
  - parts/common
  - _self_

clear: false  # true: delete the cached features

defaults:
  - parts/common
  - data: shapes
  - _self_

output: null  # null: a directory under runs/, named after the settings
pixels: true  # false: do not require image files

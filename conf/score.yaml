defaults:
  - parts/common
  - parts/metrics
  - data: shapes
  - _self_

predictions: ???  # a scene file
output: null  # null: a directory under runs/, named after the settings
pixels: false  # scoring reads no image files

defaults:
  - parts/common
  - data: shapes
  - _self_

output: ???  # the directory for the scene files and dataset.json
format: jsonl  # or coco or yolo: copies of the images with their boxes, to train a detector
pixels: true  # false: do not require image files

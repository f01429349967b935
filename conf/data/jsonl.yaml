defaults:
  - /parts/data@_here_
  - _self_

name: jsonl
flip_safe: false  # a flip would falsify "west of" or "links von"

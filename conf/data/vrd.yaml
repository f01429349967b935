defaults:
  - /parts/data@_here_
  - _self_

name: vrd

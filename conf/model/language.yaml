defaults:
  - /parts/training@_here_
  - _self_

name: language
width: 256
dropout: 0.3

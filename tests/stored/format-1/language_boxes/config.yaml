model:
  name: language_boxes
  epochs: 2
  max_steps: 12000
  optimizer: adamw
  lr: 0.001
  weight_decay: 0.01
  schedule: linear
  warmup_steps: 500
  clip: 1.0
  negatives: 1.0
  max_positives: 128
  max_pairs: 256
  flip: null
  compile: false
  width: 4
  dropout: 0.3
data:
  name: jsonl
  root: .
output: language_boxes
seed: 0
pixels: false
words:
  name: word2vec
  path: v.txt
init: null
split: test
protocols: null
top:
- 50
k: null
detector: null
threshold: 0.7
trainer: null
logger: null
cache: null
cache_gb: 20.0
label: null

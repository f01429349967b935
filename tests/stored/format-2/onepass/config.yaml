model:
  name: onepass
  epochs: 2
  max_steps: 12000
  optimizer: adamw
  lr: 0.0015
  weight_decay: 0.15
  schedule: linear
  warmup_steps: 500
  clip: 1.0
  predicate_loss: sigmoid
  negatives: 1.0
  max_positives: 128
  max_pairs: 256
  flip: null
  compile: false
  name_objects: true
  naming_backbone: null
  naming_lr: 0.1
  finetune_backbone: false
  prompt: a photo of a person PREDICATE something
  prompt_scale: 1.0
  backbone: models/siglip
  image_size: 252
  visual_scale: 0.3
  members: 2
  width: 8
  pair_width: 4
  layers: 2
  dropout: 0.25
  label_dropout: 0.05
  label_noise: 0.7
  jitter: 0.08
data:
  name: jsonl
  root: ranked
  batch_size: 8
  workers: null
  val_fraction: 0.1
  train_limit: null
  flip_safe: false
output: 2/onepass
seed: 0
pixels: true
words:
  name: minilm
  model: models/bert
init: null
split: test
protocols: null
top:
- 50
k: null
detector: null
detector_labels: null
threshold: 0.7
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32
  max_epochs: null
  max_steps: null
  accumulate_grad_batches: 1
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  enable_progress_bar: true
logger:
  _target_: null
cache: null
cache_gb: 20.0
label: null
monitor: null

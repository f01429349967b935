defaults:
  - parts/common
  - parts/run
  - parts/metrics
  - parts/detector
  - parts/trainer
  - trainer: null
  - model: lpga
  - data: shapes
  - words: minilm
  - logger: csv
  - _self_
  - callbacks: null
  - recipe: null
  - optional schedule: ${recipe}_${data}
  - experiment: null
  - debug: null

seed: 0  # seeds weight initialisation, shuffling and all sampling
pixels: true  # false: use only labels and boxes, without images
monitor: null  # the validation metric that selects best.ckpt, such as mean_recall@100; null: R@50 at k=1
init: null  # a checkpoint to start from

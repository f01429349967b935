defaults:
  - parts/common
  - parts/run
  - parts/metrics
  - parts/detector
  - parts/trainer
  - trainer: null
  - data: shapes
  - _self_

checkpoint: null  # a trained head; null: the ready model, with the dataset's predicates
pixels: null  # null: as in the checkpoint; the ready model also runs with false
balance: 0.0  # 0 to 1: trades recall for mean recall
save_predictions: false  # write predictions.jsonl, for the first protocol

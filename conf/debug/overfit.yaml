# @package _global_
# Train and evaluate on the same batch, to check that the head can overfit it.
split: train
data:
  batch_size: 8
  train_limit: ${data.batch_size}
model:
  flip: false
trainer:
  max_epochs: 100
  limit_val_batches: 0

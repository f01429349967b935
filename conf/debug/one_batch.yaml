# @package _global_
# Run one batch each of training, validation and test, to check that every stage works.
trainer:
  max_epochs: 1
  limit_train_batches: 1
  limit_val_batches: 1
  limit_test_batches: 1

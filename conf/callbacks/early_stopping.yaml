early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/score
  mode: max
  patience: 3  # the number of validations without improvement before stopping

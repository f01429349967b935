_target_: pytorch_lightning.loggers.TensorBoardLogger
name: logs

_target_: pytorch_lightning.loggers.CSVLogger  # any Lightning logger; save_dir is set to the run directory
name: logs  # the subdirectory of the run directory

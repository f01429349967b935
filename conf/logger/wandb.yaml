_target_: pytorch_lightning.loggers.WandbLogger
project: vrdzoo  # the Weights & Biases project
name: null  # null: the name of the run directory
group: null  # null: the name of the parent directory, which is the sweep's
offline: false  # true: write local files, for `wandb sync`

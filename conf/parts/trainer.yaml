# @package trainer
# Lightning's Trainer. Add any other of its arguments as +trainer.NAME=VALUE.
accelerator: auto  # a GPU if there is one, else the CPU
devices: 1  # the number of devices per node
num_nodes: 1  # the number of machines
strategy: auto  # auto: ddp if there are several devices
precision: null  # null: bf16-mixed where the hardware supports it and it is faster, otherwise 32
max_epochs: null  # null: from model.epochs and model.max_steps
max_steps: null  # the maximum number of optimiser steps
accumulate_grad_batches: 1  # batches per optimiser step
check_val_every_n_epoch: 1  # the number of epochs between validations
limit_train_batches: null  # a count or a fraction of the batches
limit_val_batches: null  # a count or a fraction of the batches
limit_test_batches: null  # a count or a fraction of the batches
enable_progress_bar: true  # shown only on a terminal; otherwise one line is logged per epoch

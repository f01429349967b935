# Every GPU of each node. For CPU processes, add trainer.accelerator=cpu trainer.devices=N.
strategy: ddp
devices: auto

# The settings of data=vgr. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/data/mine.yaml, keep `name`, and pass --config-dir DIR data=mine.
name: vgr                           # selected with data=NAME
root: null                          # the dataset's directory
batch_size: 8                       # images in a training step, on each process
workers: null                       # loader processes; null: a share of the cores, where that pays
val_fraction: 0.1                   # held out where the files have no validation split; 0: keep the last epoch
train_limit: null                   # train on only so many images
flip_safe: null                     # only "left" and "right" name a side; null: if the predicates are known
objects: 200                        # how many of the most frequent labels are kept
predicates: 130                     # and of the most frequent predicates
test_fraction: 0.3                  # of the images
split_seed: 0                       # decides which those are

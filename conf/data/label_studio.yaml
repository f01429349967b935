# The settings of data=label_studio. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/data/mine.yaml, keep `name`, and pass --config-dir DIR data=mine.
name: label_studio                  # selected with data=NAME
root: null                          # the dataset's directory
batch_size: 8                       # images in a training step, on each process
workers: null                       # loader processes; null: a share of the cores, where that pays
val_fraction: 0.1                   # held out where the files have no validation split; 0: keep the last epoch
train_limit: null                   # train on only so many images
flip_safe: null                     # only "left" and "right" name a side; null: if the predicates are known
upright: true                       # the boxes fit the photographs after their EXIF rotation, as a browser shows them
published: null                     # a benchmark's own files, whose flaws stay; null: by their content
test_fraction: 0.2                  # of the images, where the files name no split
split_seed: 0                       # decides which those are
unlabelled: null                    # the predicate of a relation that has no label; null: leave those out

# The settings of data=shapes. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/data/mine.yaml, keep `name`, and pass --config-dir DIR data=mine.
name: shapes                        # selected with data=NAME
root: null                          # the dataset's directory
batch_size: null                    # images per step and process; null: 8, or more on large data
workers: null                       # loader processes; null: a fraction of the cores, if faster
val_fraction: 0.1                   # held out if the files have no validation split; 0: keep the last epoch
train_limit: null                   # maximum number of training images
flip_safe: null                     # "left" and "right" are the only directions; null: if predicates are known
allow_missing_images: false         # a training scene without its file gives its labels and boxes
images: 240                         # training and validation images; the test split has a third as many
true_false: false                   # binary classification: label each triplet as true or false
crowded: null                       # overlapping objects; the cue is their `own` pixels or where they `touch`

# The settings of data=vg150. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/data/mine.yaml, keep `name`, and pass --config-dir DIR data=mine.
name: vg150                         # selected with data=NAME
root: null                          # the dataset's directory
batch_size: null                    # images per step and process; null: 8, or more on large data
workers: null                       # loader processes; null: a fraction of the cores, if faster
val_fraction: 0.1                   # held out if the files have no validation split; 0: keep the last epoch
train_limit: null                   # maximum number of training images
flip_safe: null                     # "left" and "right" are the only directions; null: if predicates are known
allow_missing_images: false         # a training scene without its file gives its labels and boxes
val_images: 5000                    # first N training images with relations; val_fraction if too few
pixel_boxes: null                   # boxes are in pixels, not scaled to 1024; null: infer from the sizes

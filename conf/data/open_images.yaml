# The settings of data=open_images. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/data/mine.yaml, keep `name`, and pass --config-dir DIR data=mine.
name: open_images                   # selected with data=NAME
root: null                          # the dataset's directory
batch_size: null                    # images per step and process; null: 8, or more on large data
workers: null                       # loader processes; null: a fraction of the cores, if faster
val_fraction: 0.1                   # held out if the files have no validation split; 0: keep the last epoch
train_limit: null                   # maximum number of training images
flip_safe: null                     # "left" and "right" are the only directions; null: if predicates are known
allow_missing_images: false         # a training scene without its file gives its labels and boxes
upright: null                       # boxes refer to the images after EXIF rotation; null: infer from the sizes
published: null                     # a benchmark's official files, whose errors are accepted; null: detect
test_fraction: 0.2                  # fraction of the images used for testing if the files define no split
split_seed: 0                       # seed that selects those test images

# The settings of model=frequency. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/model/mine.yaml, keep `name`, and pass --config-dir DIR model=mine.
name: frequency                     # selected with model=NAME
epochs: 1                           # passes over the training split
max_steps: 12000                    # large datasets get the epochs that fit, but at least 3; null: no limit
optimizer: adamw                    # or adam, whose weight decay is coupled; or sgd, with a momentum of 0.9
lr: 0.001                           # the learning rate after warm-up
weight_decay: 0.01                  # of every trained tensor
schedule: linear                    # or cosine, both down to 0; constant; or step: times 0.3 every 15 epochs
warmup_steps: 500                   # but at most a tenth of the run
clip: 1.0                           # the gradient's largest norm
predicate_loss: softmax             # a pair's predicates compete; sigmoid: several can be true
negatives: 1.0                      # "no relationship" pairs drawn for each annotated pair; 0: no such class
max_positives: 128                  # annotated pairs an image
max_pairs: 256                      # no negatives are added beyond so many pairs an image
flip: null                          # mirror half the images, if data.flip_safe; null: only with pixels=false
compile: false                      # train through torch.compile
name_objects: false                 # also learn to name boxes from their pixels; protocols=[sgcls] implies it
naming_backbone: null               # whose features name them; null: the head's own, or else SigLIP
naming_lr: 0.1                      # the learning rate of the layer that names them

# The settings of model=language_boxes. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/model/mine.yaml, keep `name`, and pass --config-dir DIR model=mine.
name: language_boxes                # selected with model=NAME
epochs: 20                          # passes over the training split
max_steps: 12000                    # limits the epochs, but not below 3; null: no limit
optimizer: adamw                    # or adam, whose weight decay is coupled; or sgd, with a momentum of 0.9
lr: 0.001                           # the learning rate after warm-up; scaled with data.batch_size=null
weight_decay: 0.01                  # of every trainable tensor
schedule: linear                    # or cosine, both down to 0; constant; or step: times 0.3 every 15 epochs
warmup_steps: 500                   # but at most a tenth of the run
clip: 1.0                           # the maximum gradient norm
predicate_loss: sigmoid             # several predicates of a pair can be true; or softmax
negatives: 1.0                      # unrelated pairs sampled per annotated pair; 0: no background class
max_positives: 128                  # annotated pairs sampled per image
max_pairs: 256                      # negatives are added only up to this many pairs per image
flip: null                          # flip half the images, if data.flip_safe; null: if it costs no features
compile: false                      # train through torch.compile
name_objects: false                 # also train an object classifier; protocols=[sgcls] implies it
naming_backbone: null               # that classifier's backbone; null: the head's, or else SigLIP
naming_lr: 0.1                      # that classifier's learning rate
width: 256                          # of the two hidden layers
dropout: 0.3                        # after each hidden layer

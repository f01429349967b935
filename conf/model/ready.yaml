# The settings of model=ready. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/model/mine.yaml, keep `name`, and pass --config-dir DIR model=mine.
name: ready                         # selected with model=NAME
epochs: 20                          # passes over the training split
max_steps: 12000                    # limits the epochs, but not below 3; null: no limit
optimizer: adamw                    # or adam, whose weight decay is coupled; or sgd, with a momentum of 0.9
lr: 0.0015                          # the learning rate after warm-up; scaled with data.batch_size=null
weight_decay: 0.15                  # of every trainable tensor
schedule: linear                    # or cosine, both down to 0; constant; or step: times 0.3 every 15 epochs
warmup_steps: 500                   # but at most a tenth of the run
clip: 1.0                           # the maximum gradient norm
predicate_loss: sigmoid             # a predicate's score must not depend on the others
negatives: 1.0                      # unrelated pairs sampled per annotated pair; 0: no background class
max_positives: 128                  # annotated pairs sampled per image
max_pairs: 256                      # negatives are added only up to this many pairs per image
flip: null                          # flip half the images, if data.flip_safe; null: if it costs no features
compile: false                      # train through torch.compile
name_objects: false                 # also train an object classifier; protocols=[sgcls] implies it
naming_backbone: null               # that classifier's backbone; null: the head's, or else SigLIP
naming_lr: 0.1                      # that classifier's learning rate
finetune_backbone: false            # train the backbone too, which bypasses the feature cache
prompt: a photo of a person PREDICATE something  # a SigLIP backbone adds each pair's similarity to it; null: none
prompt_scale: 1.5                   # the weight of the image-text similarity, times the uncertainty
backbone: google/siglip-base-patch16-224  # any vision model of timm or transformers
image_size: 252                     # the maximum long side of an image, unless the backbone has one size
visual_scale: 0.0                   # at 0 no trained weight reads pixels, so they can be added later
visual_gate: false                  # as in onepass, for a visual_scale above 0
members: 4                          # independent networks, whose logits are averaged
width: 128                          # of an object's state
pair_width: 64                      # of a pair's state, in the context layers; a multiple of 4
layers: 2                           # of context
dropout: 0.25                       # of word vectors and hidden layers
label_dropout: 0.05                 # the fraction of labels that are masked in training
label_noise: 0.7                    # added to word vectors in training, relative to their standard deviation
jitter: 0.08                        # of box corners in training, as a fraction of the box size
temperature: 0.1                    # of a new predicate's mixture of the known ones, times its novelty
half_trust: 50                      # a predicate with this many training relations has an uncertainty of 0.5
label_scale: 16.0                   # that of a predicate's similarity to the object's label, likewise
doubt_bias: -3.0                    # the prior log-odds of a completely new predicate

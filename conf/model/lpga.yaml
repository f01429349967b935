# The settings of model=lpga. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/model/mine.yaml, keep `name`, and pass --config-dir DIR model=mine.
name: lpga                          # selected with model=NAME
epochs: 12                          # passes over the training split
max_steps: 12000                    # limits the epochs, but not below 3; null: no limit
optimizer: adamw                    # or adam, whose weight decay is coupled; or sgd, with a momentum of 0.9
lr: 0.01                            # the learning rate after warm-up; scaled with data.batch_size=null
weight_decay: 0.01                  # of every trainable tensor
schedule: linear                    # or cosine, both down to 0; constant; or step: times 0.3 every 15 epochs
warmup_steps: 500                   # but at most a tenth of the run
clip: 1.0                           # the maximum gradient norm
predicate_loss: sigmoid             # several predicates of a pair can be true; or softmax
negatives: 0.5                      # unrelated pairs sampled per annotated pair; 0: no background class
max_positives: 128                  # annotated pairs sampled per image
max_pairs: 256                      # negatives are added only up to this many pairs per image
flip: null                          # flip half the images, if data.flip_safe; null: if it costs no features
compile: false                      # train through torch.compile
name_objects: false                 # also train an object classifier; protocols=[sgcls] implies it
naming_backbone: null               # that classifier's backbone; null: the head's, or else SigLIP
naming_lr: 0.1                      # that classifier's learning rate
finetune_backbone: false            # train the backbone too, which bypasses the feature cache
prompt: a photo of a person PREDICATE something  # a SigLIP backbone adds each pair's similarity to it; null: none
prompt_scale: 1.0                   # the initial weight of that similarity in the logits
backbone: timm/vgg16.tv_in1k        # any vision model of timm or transformers
image_size: 320                     # the maximum long side of an image
backbone_pass: image                # once per image; crop: per union box, as in the paper
crop_size: 224                      # the size of a union box's crop
bottleneck: 64                      # channels of a 1 x 1 convolution before pooling; null: none
branch_channels: 32                 # of each of the three branches
channels: 64                        # of F_T
guide_size: 100                     # m and n of eqs. 1 and 2
spatial_attention: true             # eq. 3
channel_attention: true             # eq. 4
language: true                      # word vectors guide the channel attention
position: true                      # positions guide both attentions
visual_scale: 0.5                   # F_T = 1 + this * gate * tanh(trunk); null: the trunk
visual_gate: true                   # held-out training images decide how much the pixels count
logit_scale: 4.0                    # multiplies the logits, which the normalized masks keep small
visual_lr: 0.03                     # the convolutions' multiplier of lr
dropout: 0.3                        # of F_T's channels
feature_dropout: 0.4                # of the backbone's channels
label_noise: 0.7                    # added to word vectors in training, relative to their length
jitter: 0.08                        # of box corners in training, as a fraction of the box size

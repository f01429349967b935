# The settings of model=rvl_bert. `make configs` generates this file from the Settings class.
# To customize it, copy it to DIR/model/mine.yaml, keep `name`, and pass --config-dir DIR model=mine.
name: rvl_bert                      # selected with model=NAME
epochs: 7                           # passes over the training split
max_steps: 12000                    # limits the epochs, but not below 3; null: no limit
optimizer: adamw                    # or adam, whose weight decay is coupled; or sgd, with a momentum of 0.9
lr: 0.001                           # the learning rate after warm-up; scaled with data.batch_size=null
weight_decay: 0.01                  # of every trainable tensor
schedule: linear                    # or cosine, both down to 0; constant; or step: times 0.3 every 15 epochs
warmup_steps: 500                   # but at most a tenth of the run
clip: 1.0                           # the maximum gradient norm
predicate_loss: sigmoid             # several predicates of a pair can be true; or softmax
negatives: 0.25                     # unrelated pairs sampled per annotated pair; 0: no background class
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
backbone: timm/resnet50.a1_in1k     # any of timm or transformers; caffe-resnet101 comes with init=
image_size: 384                     # the maximum long side of an image
bert: google-bert/bert-base-uncased  # a BERT of transformers, with its tokenizer
layers: null                        # keep only BERT's first layers; null: all
visual_layers: 1                    # the last layers, which read the image; null: all, as in the paper
finetune_bert: false                # train it too
frozen_dropout: false               # keep dropout on in the frozen parts, as the released code does
res5: true                          # a timm ResNet's last stage runs on each region; false: pool its map, like any other's
short_side: null                    # scale to this as far as image_size allows; null: shrink to that alone
least_side: 192                     # with res5 and no short_side: the minimum short side
region_grid: 7                      # of RoIAlign before res5; the paper's is 14
vl_knowledge: false                 # "+VL": needs init=, and freezes the visual inputs that come with it
init_parts: all                     # what init= supplies; backbone: start from text BERT
visual_gain: 0.05                   # the regions' initial LayerNorm gain; the words' is a tenth of it
visual_gate: true                   # held-out training images decide how much the pixels count
inputs_lr: 0.1                      # lr multiplier of the region projection and the words' visual gain
visual_lr: 0.1                      # and of mask attention, the regions' gain and fine-tuned parts
regions: paper                      # subject, object (and union if true/false); released: the image and all three
ordered_regions: true               # a position for each region; as released they share one
mask_attention: true                # eqs. 5-9
mask_form: paper                    # or released: batch norm for eq. 5's ReLU, and a W2 for each role
mask_width: 128                     # of eqs. 5-7, between two more linear layers; null: BERT's own
mask_gain: 3.0                      # the scale of a word's attended feature, relative to the image's
mask_loss: mse                      # or bce, which treats the 0-1 mask as logits
mask_weight: 0.02                   # of that loss; at 1 it dominates the predicate loss's gradient
spatial: true                       # eqs. 10-11
relative_boxes: true                # eq. 10 also reads each box relative to the other
fusion: concat                      # or add: alpha * C_so + (1 - alpha) * h_so
alpha: 0.5                          # with fusion=add
classifier: paper                   # two layers; released: four
standardise: true                   # h_so, by running statistics
dropout: 0.3                        # in the classifier

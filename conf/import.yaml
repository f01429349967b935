defaults:
  - parts/common
  - _self_

source: ???  # vl-bert-base-e2e.model, or one of RVL-BERT's VRD checkpoints
output: null  # null: a directory under runs/, named after the settings
bert: google-bert/bert-base-uncased  # supplies the tokenizer
alpha: null  # for a checkpoint that adds the spatial feature: its weight, which the file does not record

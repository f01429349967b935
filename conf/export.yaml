defaults:
  - parts/common
  - _self_

checkpoint: null  # a trained head; null: the ready model
output: null  # null: a directory under runs/, named after the settings
labels: null  # the object labels that the file accepts, as in [person,"traffic light"]; null: the head's and the default detector's
predicates: null  # the predicates that the file scores; the ready model accepts any; null: the head's
pixels: null  # null: as in the checkpoint; the ready model also exports with false

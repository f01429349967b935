# Any other setting is passed to `train` in every job. Prefix a head's name to set it for that head only.
defaults:
  - _self_
  - parts/report
  - table: null

models: [rvl_bert, lpga, onepass]  # the heads to compare
experiments: []  # the experiments to compare, instead of models
baselines: [frequency]  # heads that are always added
seeds: [0]  # each model is trained once with each seed
parallel: 1  # the number of concurrent jobs; they divide the GPUs among them
output: null  # null: a directory under runs/, named after the settings
hydra:
  help:
    template: |-
      Settings, overridden as key=value:

      $CONFIG
      $APP_CONFIG_GROUPS
      table=NAME sets experiments to the rows of a paper's table. recipe=tuned runs them with the
      heads' defaults instead of the paper's settings.
      Any other setting is passed to `vrdzoo train` in every job.
      Prefix a head's name to set it for that head only, as in rvl_bert.layers=2.

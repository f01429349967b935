# @package _global_
# An example of a search, with the optuna extra: vrdzoo train -m experiment=search_onepass data=...
defaults:
  - override /model: onepass
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    n_trials: 20
    params:
      model.lr: tag(log, interval(3e-4, 5e-3))
      model.dropout: interval(0.1, 0.5)
      model.width: choice(64, 128, 256)

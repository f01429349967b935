"""Baselines on word vectors and boxes."""

"""Hydra config groups, installed as vrdzoo.conf."""

"""Pretrained vision and text encoders, and the cache of their features."""

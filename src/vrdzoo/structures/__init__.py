"""Data types that the packages share: scenes, images, boxes and batches."""

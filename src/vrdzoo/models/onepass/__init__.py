"""A head that scores all of an image's pairs in one pass."""

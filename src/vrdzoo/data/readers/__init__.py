"""Dataset readers, one module per file format. None of them imports torch."""

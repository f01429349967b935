"""Checkpoints, run directories, fingerprints and Hugging Face Hub access."""

"""The command line. No other package composes Hydra configs."""

"""Running a trained head: prediction, evaluation and detectors."""

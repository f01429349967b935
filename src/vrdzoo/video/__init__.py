"""Prediction on video: decoding, tracking, smoothing, intervals and the annotated video."""

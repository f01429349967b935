"""Sources of detected objects: Hub models and stored detections."""

# @package _global_
detector: null  # a Hub name, with :SIZE to set the image's shorter side; or stored detections: a scene file, COCO results or a YOLO directory
detector_labels: null  # the labels to detect; null: the head's labels for a zero-shot detector, otherwise all of the detector's
threshold: null  # the minimum detection confidence; null: 0.7, 0.05 for a zero-shot detector, 0 for stored detections

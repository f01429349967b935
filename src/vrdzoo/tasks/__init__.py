"""What is asked of a head: each task has its targets, its loss and its decoding."""

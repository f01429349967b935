# @package _global_
defaults:
  - help

cache: null  # the feature cache directory; null: $VRDZOO_CACHE, or else the user's cache directory

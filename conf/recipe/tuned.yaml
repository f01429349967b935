# @package _global_
# Keep the heads' defaults. An experiment then sets only the settings that define its row.

# @package _global_
output: null  # null: a directory under runs/, named after the settings
cache_gb: 20.0  # the feature cache's size limit in GB; 0 disables the cache
parallel: 1  # the number of concurrent jobs in a sweep; they divide the GPUs among them

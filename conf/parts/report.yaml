# @package _global_
metric: null  # the metric whose differences are tested, such as mean_ap, or a list; null: the runs' monitor
columns: null  # the main table's metrics and costs, as in [recall@50,mean_ap,latency_ms]; null: the usual ones
compare: null  # two rows, by name or number, whose differences are plotted by predicate; null: the two best

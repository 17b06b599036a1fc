group: sophia
task: [sophia_gsm8k, sophia_aqua, sophia_logiqa, sophia_math]
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
  - {metric: tokens, weight_by_size: false}
  - {metric: truncated, weight_by_size: false}
  - {metric: steered, weight_by_size: false}
metadata:
  version: 1

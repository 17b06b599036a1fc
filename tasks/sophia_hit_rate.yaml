task: sophia_hit_rate
class: !function sophia_eval.harness.tasks.HitRateTask
output_type: generate_until
test_split: test
num_fewshot: 0
doc_to_text: question
doc_to_target: prefix
generation_kwargs:
  until: []  # a replay ends when its one step closes or overruns
metric_list:
  - {metric: hit_rate, aggregation: mean, higher_is_better: true}
  - {metric: overran, aggregation: mean, higher_is_better: false}
metadata:
  version: 1

class: !function sophia_eval.harness.tasks.AnswerTask
output_type: generate_until
test_split: test
num_fewshot: 0
doc_to_text: question  # the class adds the instruction
doc_to_target: gold
generation_kwargs:
  until: []
  max_gen_toks: 16384  # lowered for each question to what the model's context allows
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: tokens, aggregation: mean, higher_is_better: false}
  - {metric: truncated, aggregation: mean, higher_is_better: false}
  - {metric: steered, aggregation: mean, higher_is_better: null}
  - {metric: repeated, aggregation: mean, higher_is_better: false}
metadata:
  version: 1

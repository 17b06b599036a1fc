task: yes_no
dataset_path: json
dataset_kwargs:
  data_files: {train: train.jsonl, test: test.jsonl}
training_split: train
test_split: test
output_type: generate_until
doc_to_text: "{{question}} Work it out step by step, then say yes or no."
doc_to_target: answer
generation_kwargs: {until: [], max_gen_toks: 96}
filter_list:
  - name: last
    filter:
      - {function: regex, regex_pattern: "(?i)\\b(yes|no)\\b", group_select: -1}
      - {function: take_first}
metric_list:
  - {metric: exact_match, ignore_case: true, aggregation: mean, higher_is_better: true}

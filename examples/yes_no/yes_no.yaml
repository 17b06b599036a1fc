task: yes_no
dataset_path: json
dataset_kwargs:
  data_files: {train: train.jsonl, test: test.jsonl}
training_split: train
test_split: test
output_type: generate_until
doc_to_text: "{{question}} Work it out, then say yes or no."
doc_to_target: answer
num_fewshot: 2
fewshot_config:
  sampler: first_n
  samples:
    - question: A shelf holds 2 boxes of 5 pens. Are there more than 8 pens?
      answer: First, there are 2 boxes, and each box holds 5 pens. Next, 2 x 5 = 10, so the shelf holds 10 pens. Now, 10 is more than 8. So the answer is yes.
    - question: A shelf holds 3 boxes of 7 pens. Are there more than 30 pens?
      answer: First, there are 3 boxes, and each box holds 7 pens. Next, 3 x 7 = 21, so the shelf holds 21 pens. Now, 21 is less than 30. So the answer is no.
generation_kwargs: {until: [], max_gen_toks: 96}
filter_list:
  - name: last
    filter:
      - {function: regex, regex_pattern: "(?i)\\b(yes|no)\\b", group_select: -1}
      - {function: take_first}
metric_list:
  - {metric: exact_match, ignore_case: true, aggregation: mean, higher_is_better: true}

include: _answers.yaml.inc
task: sophia_starter
dataset_name: starter
generation_kwargs:
  until: []
  max_gen_toks: 1024

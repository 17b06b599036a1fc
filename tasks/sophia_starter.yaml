include: _answers.yaml.inc
task: sophia_starter
generation_kwargs:
  until: []
  max_gen_toks: 1024

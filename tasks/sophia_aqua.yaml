include: _answers.yaml.inc
task: sophia_aqua
dataset_name: aqua

include: _answers.yaml.inc
task: sophia_math
dataset_name: math

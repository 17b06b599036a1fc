include: _answers.yaml.inc
task: sophia_logiqa
dataset_name: logiqa

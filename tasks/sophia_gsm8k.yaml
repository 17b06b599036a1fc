include: _answers.yaml.inc
task: sophia_gsm8k
dataset_name: gsm8k

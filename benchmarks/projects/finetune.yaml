seed_everything: 0
model:
  class_path: benchmarks.projects.finetune.Model
data:
  class_path: benchmarks.projects.finetune.Data
trainer:
  max_epochs: 3

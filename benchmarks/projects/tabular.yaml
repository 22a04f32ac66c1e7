seed_everything: 0
model:
  class_path: benchmarks.projects.tabular.Model
data:
  class_path: benchmarks.projects.tabular.Data
trainer:
  max_epochs: 50

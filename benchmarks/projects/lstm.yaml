seed_everything: 0
model:
  class_path: benchmarks.projects.lstm.Model
data:
  class_path: benchmarks.projects.lstm.Data
trainer:
  max_epochs: 20

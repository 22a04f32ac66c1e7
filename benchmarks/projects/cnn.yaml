seed_everything: 0
model:
  class_path: benchmarks.projects.cnn.Model
data:
  class_path: benchmarks.projects.cnn.Data
trainer:
  max_epochs: 30

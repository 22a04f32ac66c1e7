seed_everything: 0
model:
  class_path: benchmarks.projects.gan.Model
data:
  class_path: benchmarks.projects.gan.Data
trainer:
  max_epochs: 25

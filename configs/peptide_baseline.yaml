# The full peptide sequencer in float32, uncompiled, at batch 64: the recipe to measure against.
seed_everything: 0
model:
  class_path: lit_optim.models.peptide.PeptideSequencer
data:
  class_path: lit_optim.models.peptide.PeptideData
  init_args:
    batch_size: 64
trainer:
  precision: 32-true
  max_steps: 50000
  gradient_clip_val: 1.0
  log_every_n_steps: 100
  val_check_interval: 1000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lit_optim.callbacks.EMA
      init_args: {decay: 0.999}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/seq_acc, mode: max, filename: best, enable_version_counter: false}
    - class_path: lit_optim.callbacks.LastCheckpoint
      init_args: {every_n_steps: 5000, every_sec: 300}

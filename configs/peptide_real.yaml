# The ladder sequencer, trained on realistic simulated spectra, for an instrument's own files.
seed_everything: 0
model:
  class_path: lit_optim.models.peptide.LadderSequencer
  init_args:
    preprocessing: {max_mz: 2500, max_peaks: 150}
data:
  class_path: lit_optim.models.peptide.PeptideData
  init_args: {batch_size: 64, simulator: realistic, eval_size: 1000}
trainer:
  precision: 32-true
  max_steps: 3000
  gradient_clip_val: 1.0
  log_every_n_steps: 50
  val_check_interval: 1000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor

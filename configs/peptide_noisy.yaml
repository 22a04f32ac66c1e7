# The ladder sequencer at the noise level of the simple curriculum's last stage.
seed_everything: 0
model:
  class_path: lit_optim.models.peptide.LadderSequencer
data:
  class_path: lit_optim.models.peptide.PeptideData
  init_args:
    batch_size: 64
    curriculum:
      - {max_length: 18, noise_peaks: 8, dropped: 0.15, mass_error_ppm: 15, intensity_noise: 0.2}
trainer:
  precision: 32-true
  max_steps: 600
  gradient_clip_val: 1.0
  log_every_n_steps: 50
  val_check_interval: 300
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor

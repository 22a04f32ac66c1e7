# A small sequencer that learns clean peptides of 7 to 10 residues in a minute or two on a CPU.
seed_everything: 0
model:
  class_path: lit_optim.models.peptide.PeptideSequencer
  init_args:
    width: 64
    hidden: 128
    encoder_layers: 2
    core_layers: 1
    supervision_steps: 2
    latent_steps: 1
    dropout: 0.0
    mass_gaps: true
    optimizer: muon
    learning_rate: 8.0e-3
    warmup_steps: 50
data:
  class_path: lit_optim.models.peptide.PeptideData
  init_args:
    batch_size: 64
    curriculum:
      - {steps: 1200, min_length: 7, max_length: 10}
trainer:
  precision: bf16-mixed
  max_steps: 1200
  gradient_clip_val: 1.0
  log_every_n_steps: 25
  val_check_interval: 200
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lit_optim.callbacks.EMA
      init_args: {decay: 0.99}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/seq_acc, mode: max, filename: best, enable_version_counter: false}
    - class_path: lit_optim.callbacks.LastCheckpoint
      init_args: {every_n_steps: 5000, every_sec: 30}

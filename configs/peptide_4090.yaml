# The full peptide sequencer for a 24 GB GPU: batch 192, mixed precision, compiled.
# It also starts on a CPU, where peptide_quick is the better choice.
seed_everything: 0
model:
  class_path: lit_optim.models.peptide.PeptideSequencer
  init_args:
    width: 256
    supervision_steps: 8
    latent_steps: 4
    dropout: 0.1
    learning_rate: 1.0e-4
    weight_decay: 0.01
    warmup_steps: 1000
data:
  class_path: lit_optim.models.peptide.PeptideData
  init_args:
    batch_size: 192
    num_workers: 1
trainer:
  precision: bf16-mixed
  max_steps: 50000
  gradient_clip_val: 1.0
  log_every_n_steps: 100
  val_check_interval: 1000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    # The core runs 40 times a step, so compiling it alone covers nearly all of the work.
    # On a GPU its many small kernels are replayed as CUDA graphs.
    - class_path: lit_optim.callbacks.Compile
      init_args:
        {modules: [network.core], devices: [cuda], dynamic: false, start_step: 3, mode: reduce-overhead}
    - class_path: lit_optim.callbacks.Compile
      init_args: {modules: [network.core], devices: [cpu], dynamic: false, start_step: 3}
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lit_optim.callbacks.EMA
      init_args: {decay: 0.999}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/seq_acc, mode: max, filename: best, enable_version_counter: false}
    - class_path: lit_optim.callbacks.LastCheckpoint
      init_args: {every_n_steps: 5000, every_sec: 300}

# The full formula VAE, 107M parameters, for an 8 GB GPU. Give it a table with --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.formula_vae.FormulaVAE
  init_args:
    scheduled_sampling: true
    reinforce_weight: 0.001
    reinforce_from: 0.4
    learning_rate: 1.0e-4
    restart_epochs: 100
    checkpointing: false
data:
  class_path: lit_optim.models.formula_vae.FormulaData
  init_args: {batch_size: 16}
trainer:
  precision: bf16-mixed
  max_epochs: 2000
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.TrueARExactMatch
      init_args: {task: lit_optim.models.formula_vae.decoding_task, batch_tokens: 2048}
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        {monitor: val/ar_exact_match, mode: max, filename: best, enable_version_counter: false}

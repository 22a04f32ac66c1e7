# A smaller student of a trained formula VAE.
# It needs --model.teacher, and the teacher's table as --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.formula_vae.FormulaVAE
  init_args:
    teacher: teacher.ckpt
    width: 64
    depth: 1
    heads: 4
    latent: 32
    ordered: true
    dropout: 0.0
    scheduled_sampling: false
    reinforce_weight: 0.0
    optimizer: muon
    learning_rate: 3.0e-3
    restart_epochs: null
data:
  class_path: lit_optim.models.formula_vae.FormulaData
  init_args: {batch_size: 64, eval_batch_size: 512}
trainer:
  precision: bf16-mixed
  max_epochs: 16
  check_val_every_n_epoch: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 20
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.TrueARExactMatch
      init_args: {task: lit_optim.models.formula_vae.decoding_task}
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        {monitor: val/ar_exact_match, mode: max, filename: best, enable_version_counter: false}

# A one-block student of a trained GPT, which also serves as its draft in `generate`.
# It needs --model.teacher, and the teacher's corpus as --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.gpt.GPT
  init_args: {teacher: teacher.ckpt, depth: 1, width: 128, heads: 2, decay_share: 0.6}
data:
  class_path: lit_optim.models.gpt.TextData
  init_args: {batch_size: 16, length: 128}
trainer:
  precision: bf16-mixed
  max_steps: 300
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  val_check_interval: 100
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor

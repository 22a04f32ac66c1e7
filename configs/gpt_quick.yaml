# A small GPT that learns from Python's own language reference, in a minute or two on a CPU.
seed_everything: 0
model:
  class_path: lit_optim.models.gpt.GPT
  init_args: {depth: 3, width: 128, heads: 2, vocab_size: 2048, context: 512, decay_share: 0.6}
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
    - class_path: lit_optim.callbacks.KVCacheEval
      init_args: {prompts: [A class definition, The "for" statement]}

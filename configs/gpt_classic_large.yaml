# A classic GPT of 70.37M parameters, with AdamW. Give it a corpus with --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.gpt.GPT
  init_args:
    {architecture: classic, depth: 6, width: 512, heads: 8, vocab_size: 50000, context: 512, optimizer: adamw}
data:
  class_path: lit_optim.models.gpt.TextData
  init_args: {batch_size: 32, length: 128}
trainer:
  precision: bf16-mixed
  max_steps: 5000
  gradient_clip_val: 1.0
  val_check_interval: 500
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.Compile
      init_args: {modules: [network.layer, loss.score]}
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lit_optim.callbacks.KVCacheEval
      init_args: {prompts: [Once upon a time]}

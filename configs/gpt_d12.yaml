# The 178.5M GPT, for a large GPU. Give it a corpus with --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.gpt.GPT
  init_args: {depth: 12, heads: 12, kv_heads: 6, vocab_size: 65536, context: 2048}
data:
  class_path: lit_optim.models.gpt.TextData
  init_args: {batch_size: 16}
trainer:
  precision: bf16-mixed
  max_steps: 6810  # 20 tokens for each parameter
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  val_check_interval: 500
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.BatchSizeFinder
      init_args: {effective_batch_size: 256}  # rows of 2,048: 524,288 tokens in a step
    - class_path: lit_optim.callbacks.Compile
      init_args: {modules: [network.layer, loss.score]}
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lit_optim.callbacks.KVCacheEval
      init_args: {prompts: [The capital of France is, Once upon a time]}

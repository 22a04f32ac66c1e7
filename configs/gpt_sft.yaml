# One epoch of chat fine-tuning. It needs --model.pretrained and --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.gpt.GPT
  init_args: {pretrained: pretrained.ckpt, rate_scale: 0.02, decay_share: 1.0}
data:
  class_path: lit_optim.models.gpt.ChatData
  init_args: {batch_size: 8}
trainer:
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.Compile
      init_args: {modules: [network.layer, loss.score]}
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lit_optim.callbacks.KVCacheEval
      init_args: {prompts: ["What is 2 + 2?"]}

# The full encoder for Llama 3.1 8B and Qwen2.5 7B, whose weights take 29 GiB on each GPU.
# Llama is gated: accept its licence on the hub, and run `hf auth login`. Set --data.train_path.
seed_everything: 0
model:
  class_path: lit_optim.models.latent_prompt.LatentPrompt
  init_args:
    models: [meta-llama/Llama-3.1-8B-Instruct, Qwen/Qwen2.5-7B-Instruct]
    slots: 16
    bos: true
data:
  class_path: lit_optim.models.latent_prompt.QuestionData
  init_args: {batch_size: 32, max_tokens: 32768, eval_size: 1000, num_workers: 2}
trainer:
  precision: bf16-mixed
  max_epochs: 8
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/f1, mode: max, filename: best, enable_version_counter: false}

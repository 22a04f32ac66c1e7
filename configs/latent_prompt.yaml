# A small encoder for SmolLM2-135M-Instruct and distilgpt2, which are downloaded on first use.
# Without --data.train_path, it learns a generated look-up task.
seed_everything: 0
model:
  class_path: lit_optim.models.latent_prompt.LatentPrompt
  init_args:
    models: [HuggingFaceTB/SmolLM2-135M-Instruct, distilbert/distilgpt2]
    slots: 4
    width: 128
    heads: 4
    depth: 2
    optimizer: muon
    learning_rate: 2.0e-3
    warmup_steps: 20
data:
  class_path: lit_optim.models.latent_prompt.QuestionData
  init_args: {batch_size: 16, eval_size: 500}
trainer:
  precision: bf16-mixed
  max_steps: 400
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  val_check_interval: 200
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lit_optim.callbacks.ThroughputLogger
    - class_path: lit_optim.callbacks.GPUMonitor

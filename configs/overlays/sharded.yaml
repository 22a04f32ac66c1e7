# As multi_gpu, with the optimizer's state shared out among the processes. For the large recipes.
trainer:
  devices: auto
  strategy:
    class_path: lit_optim.training.sharding.ShardedDDP
    dict_kwargs: {gradient_as_bucket_view: true, broadcast_buffers: false}

# Add to any recipe with a second --config: one process for each GPU of this machine.
trainer:
  devices: auto
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    dict_kwargs: {gradient_as_bucket_view: true, broadcast_buffers: false}

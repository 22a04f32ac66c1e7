"""What every model shares: optimizers, schedules, resumable loading and checkpoints."""

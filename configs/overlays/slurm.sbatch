#!/bin/bash
# sbatch slurm.sbatch --config gpt_d12 --data.train_path corpus
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@120

# SIGTERM saves the run. Submitted again from the same folder, or requeued, it goes on from there.
srun lit-optim fit "$@" --config sharded --ckpt_path last \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"

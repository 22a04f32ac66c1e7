"""Make PyTorch Lightning training runs fast, and prove that they are still right."""

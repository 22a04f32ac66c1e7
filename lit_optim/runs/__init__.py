"""What the command line adds to LightningCLI: recipes, settings from checkpoints, reports."""

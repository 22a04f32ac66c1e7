"""The models. None imports another."""

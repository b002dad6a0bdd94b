"""The model loader, which builds a model from a checkpoint."""

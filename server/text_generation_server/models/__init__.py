"""The model architectures, with their typed configs, their base classes and the registry."""

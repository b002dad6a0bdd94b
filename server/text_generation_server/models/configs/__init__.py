"""A typed config for each architecture, parsed and checked once from config.json. Nothing here imports torch.

A key is read only if some layer of the model needs it, so a bad value in an unused key does not stop a checkpoint.
"""

"""The `text-generation-launcher` command, which starts and supervises the router and the shards.

`launch.py` has the order of start-up. Nothing here imports torch.
"""

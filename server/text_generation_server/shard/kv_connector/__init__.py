"""The shard's half of the KV connector, which keeps the prefix cache on disk.

The launcher uses `folder.py`, so neither that module nor this one imports torch.
"""

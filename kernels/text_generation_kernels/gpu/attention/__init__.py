"""Attention kernels over the paged KV cache.

`paged.py` computes MLA and grouped-query attention over whole contexts. `sparse.py` computes the sparse MLA of
DeepSeek-V3.2 and the attention of V4, over the rows that `indexer.py` selects or `compressor.py` writes.
"""

"""The grammar sandbox, which runs llguidance in processes of its own. Nothing here imports torch.

A call into llguidance cannot be interrupted, and some grammars make one take minutes, gigabytes or the whole stack.
So each request's grammar lives in a grammar worker: a process with limits on its time and memory.
"""

"""GGUF files: their headers, and the config and tokenizer that a header implies."""

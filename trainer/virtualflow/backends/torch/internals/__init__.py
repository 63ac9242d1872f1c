"""Every private name of PyTorch and transformers that we use. Each function says what it assumes."""

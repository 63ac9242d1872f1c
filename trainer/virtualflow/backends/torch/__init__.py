"""The PyTorch back end. Scripts own their loop, and hand each batch to `vf.backward`."""

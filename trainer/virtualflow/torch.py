"""Elastic PyTorch training that ends with the same weights, bit for bit, on any number of workers."""

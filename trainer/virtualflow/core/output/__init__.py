"""The folder `vf.output_dir()`, whose files outlast the worker that wrote them."""

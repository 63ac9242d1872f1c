"""`vf.Trainer`, which runs the steps of `transformers.Trainer` within `vf.epochs`."""

"""`vf.DataLoader`, which gives every worker the same batches and has each load only its own rows."""

"""What the script's code sees, draws and changes while one virtual node is traced."""

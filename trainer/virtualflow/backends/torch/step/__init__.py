"""`vf.backward`: running virtual nodes, and adding up their gradients and their changes to buffers."""

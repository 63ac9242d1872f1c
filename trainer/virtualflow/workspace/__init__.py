"""What runs in pods to give a job its code and packages. `virtualflow_api.workspace` describes the whole."""

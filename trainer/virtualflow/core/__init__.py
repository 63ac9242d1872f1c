"""The elastic trainer, which imports no framework. `backend.py` says what a framework must supply."""

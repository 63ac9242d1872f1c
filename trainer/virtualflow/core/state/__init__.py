"""The state that a script keeps in its own Python objects: finding it, copying it and putting it back."""

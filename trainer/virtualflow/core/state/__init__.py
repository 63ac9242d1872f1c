"""The state that a script keeps in its own Python objects: finding it, copying it and putting it back.

This package knows Python's, NumPy's and pandas's objects. A back end adds its framework's through `savers.register`.

- `flat_values` turns one value into a tree that the codec can store, and back.
- `object_state` watches one object, and saves the attributes that have changed.
- `carried_state` does that for callbacks and for `tracked` objects, and refuses a worker that cannot get it all.
- `outside_variables` and `generators` find the state that an object's code keeps outside of it.
"""

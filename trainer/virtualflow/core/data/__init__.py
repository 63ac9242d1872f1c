"""The order of a job's examples, the rows that each virtual node gets, and the position in the data.

A task reads batches through a `cursor.DataCursor`, from anything that is a `source.Source`. This package has the two
sources that most data needs, and a new kind of data plugs into one of them:

- If any example can be read by its index, write a `table.Table`. `indexed.Indexed` shuffles it, reads ahead, and reads
  only this worker's rows.
- If it comes as whole batches in an order of its own, write a `reader.Reader`, or use `iterable.IterableReader`.
  `sequential.Sequential` reads ahead, and saves and restores the position.

Tables and readers that need a framework live in its back end's `data` package, which also picks one for each argument.
"""

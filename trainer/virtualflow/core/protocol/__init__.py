"""Pure: a worker's lifecycle, the journal, and the messages between workers."""

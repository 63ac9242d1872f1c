"""A worker's lifecycle, the journal, and the messages between workers, as code with no threads or sockets."""

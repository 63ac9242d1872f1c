"""Each Keras call as a task that the core's elastic loop can run."""

"""Running Keras callbacks on every worker of a job, and looking after the files that they write."""

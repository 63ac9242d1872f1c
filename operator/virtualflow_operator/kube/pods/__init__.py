"""The pods of a job: how they are built from its template, and what their status means."""

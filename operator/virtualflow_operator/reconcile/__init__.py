"""Pure decisions, which turn a job and what was seen of its workers into a new status and actions."""

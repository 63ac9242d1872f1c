"""Which worker runs which virtual nodes, and how their results are summed. Nothing here has side effects."""

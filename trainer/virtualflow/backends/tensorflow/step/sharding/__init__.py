"""Splitting a traced step along the batch axis, so that its virtual nodes compute what one device would."""

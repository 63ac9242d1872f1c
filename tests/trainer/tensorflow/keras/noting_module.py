"""A script's helper module, with state of its own."""

RECORDED = []


def record(value):
    RECORDED.append(value)

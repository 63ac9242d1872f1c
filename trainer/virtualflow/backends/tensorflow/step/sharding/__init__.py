"""Splits a traced step along the batch axis, so that its virtual nodes together compute what one device would.

- `kinds` describes how a tensor on one node relates to the same tensor on the whole batch.
- `propagation` finds the kinds of an operation's outputs, by the rules in `row_rules`, `size_rules` and `linear_rules`.
- `partitioner` follows a trace, and inserts `collectives` wherever an operation needs other nodes' rows.
- `tapes` makes gradient tapes in that trace give the whole batch's gradient.
- `rounds` cuts the finished trace at those collectives, and runs the pieces with an exchange after each.
"""

"""What is assumed of CPython's bytecode and frames. It needs no other package, so any Python can run it."""

import inspect
import itertools
import sys

from virtualflow.core.internals.frames import assign_local, before_next_statement
from virtualflow.core.state.for_statement import ForStatement, Site


class Items:
    """Yields two items, and tells `on_next` of each and `on_leave` of how the loop was left."""

    def __init__(self, on_next=lambda *_: None, on_leave=None):
        self.on_next, self.on_leave = on_next, on_leave

    def __iter__(self):
        return Reader(self, Site.of(inspect.currentframe().f_back))


class Reader:
    def __init__(self, items, made):
        self.items, self.made, self.count = items, made, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.loop, self.count = ForStatement(inspect.currentframe().f_back), self.count + 1
        if self.count > 2:
            raise StopIteration
        return self.items.on_next(self.loop, self)

    def __del__(self):
        if self.items.on_leave and self.count <= 2 and self.loop.is_running():
            before_next_statement(self.loop.frame, self.loop.is_unwinding(), self.items.on_leave)


def test_enumerate_moves_on_and_a_local_is_assigned():
    def on_next(loop, reader):
        loop.skip(reader, reader.made, 10)
        assign_local(loop.frame, "mark", reader.count)

    seen, mark = [], 0
    for index, _ in enumerate(Items(on_next), 1):
        seen.append((index, mark))
    assert seen == [(11, 1), (22, 2)]


def test_only_a_loop_that_counts_nothing_else_can_be_entered():
    items, found = Items(lambda loop, reader: loop.obstacle(reader, reader.made)), []
    for obstacle in items:
        found += [obstacle]
    for _, (obstacle, _) in enumerate(zip(items, items, strict=True)):
        found += [obstacle]
    assert found == [None] * 4
    for obstacle in itertools.islice(items, 1):
        assert obstacle == "islice()"
    for _, obstacle in zip(range(2), items, strict=True):
        assert obstacle == "zip()"
    kept = iter(items)
    for _ in range(2):
        for obstacle in kept:
            assert "variable" in obstacle
            break
    assert [each for each in items] == ["a comprehension"] * 2
    assert list(each for each in items) == ["a generator"] * 2
    assert "next()" in next(iter(items))


def test_a_variable_is_live_if_it_may_be_read_before_it_is_written():
    def on_next(loop, reader):
        written = loop.program.names(loop.program.body(loop.offset))[1]
        return written, {name for name in written if loop.program.is_live(name, loop.offset)}

    def script(seen):  # It has no assert, for which pytest would add variables and a call of `locals`.
        total = failures = last = 0
        for found in Items(on_next):
            seen.append(found)
            try:
                temporary = last = 1
                total += temporary
            except KeyError:
                failures += 1
        return last

    assert script(seen := []) == 1
    assert seen == 2 * [({"found", "temporary", "total", "failures", "last"}, {"total", "failures", "last"})]


def test_the_next_statement_learns_how_the_loop_was_left():
    heard, error, tracer = [], KeyError(), sys.gettrace()

    def leave(how):
        for _ in Items(on_leave=heard.append):
            if how == "return":
                return how
            if how == "raise":
                raise error
            break
        heard.append("after")

    leave("break")
    leave("return")
    try:
        leave("raise")
    except KeyError:
        heard.append("caught")
    try:
        for _ in Items(on_leave=heard.append):
            raise error
    except KeyError:
        heard.append("caught")
    assert heard == [None, "after", None, error, "caught", error, "caught"]
    assert sys.gettrace() is tracer


def test_a_comprehension_is_told_from_a_statement_that_ends_with_one():
    found = []
    items = Items(lambda loop, reader: found.append(loop.program.is_comprehension(loop.offset)))
    assert [a for _ in items for a in range(1) if not a] == [0, 0]
    assert {a: [b for b in range(a)] for a in range(1) for _ in items} == {0: []}
    assert found == [True] * 4

    found.clear()
    for _ in items:
        [a for a in range(2) for _ in range(2)]
    exec("for _ in items:\n    annotated: int = 1", {"items": items})
    assert found == [False] * 4

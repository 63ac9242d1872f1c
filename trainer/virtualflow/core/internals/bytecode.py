"""Reads from CPython's bytecode where a `for` loop is, and which variables the code will still read.

It assumes the instructions' names of Python 3.11 to 3.14, and that a loop's body lies between its `FOR_ITER` and that
instruction's target, except for exception handlers.
"""

import bisect
import dis
import functools
import inspect
from collections.abc import Iterable
from types import CodeType

_ENDS = "JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"
_SCOPES = "_FAST", "_NAME", "_GLOBAL", "_DEREF", "_CLOSURE"
_COLLECTS = "LIST_APPEND", "SET_ADD", "MAP_ADD"
_READS_ANY = {"locals", "globals", "eval", "exec"}

Names = frozenset[str]


class Program:
    """One code object's instructions, and the ways in which control passes between them."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        listing = dis.Bytecode(code)
        self._at = {instruction.offset: instruction for instruction in listing}
        self._offsets = list(self._at)
        entries = listing.exception_entries  # type: ignore[attr-defined]
        self._handlers = {at: entry.target for entry in entries for at in range(entry.start, entry.end, 2)}

    def instruction(self, offset: int) -> dis.Instruction:
        """Returns the instruction that a frame's `f_lasti` is in."""
        return self._at[self._offsets[bisect.bisect_right(self._offsets, offset) - 1]]

    def between(self, start: int, stop: int) -> list[dis.Instruction]:
        offsets = self._offsets[bisect.bisect_left(self._offsets, start) : bisect.bisect_left(self._offsets, stop)]
        return [self._at[offset] for offset in offsets]

    @functools.cache  # noqa: B019 (Programs are cached for good themselves.)
    def body(self, loop: int) -> frozenset[int]:
        """Returns the offsets of the loop whose `FOR_ITER` is at this one."""
        body = {each.offset for each in self.between(loop, self._at[loop].argval)}
        outer = self._handlers.get(loop)
        waiting = [(target, target) for target in {self._handlers.get(at) for at in body} - {outer} if target]
        for offset, handler in waiting:
            if offset not in body and offset >= handler and offset != outer:
                body.add(offset)
                waiting += [(following, handler) for following in self._successors(offset)]
        return frozenset(body)

    def is_comprehension(self, loop: int) -> bool:
        """Returns whether the loop adds to a collection that lies below its iterator on the stack."""
        ends: list[int] = []
        for each in self.between(loop, self._at[loop].argval):
            ends = [end for end in ends if end > each.offset] + [each.argval] * (each.opname == "FOR_ITER")
            if each.opname in _COLLECTS and each.argval > len(ends):
                return True
        return False

    def may_repeat(self, start: int, loop: int) -> bool:
        """Returns whether a loop that begins after `start` encloses this one."""
        jumps = (each for each in self._at.values() if each.opcode in dis.hasjrel and each.offset > loop)
        return any(start < jump.argval <= loop and jump.offset not in self.body(loop) for jump in jumps)

    def names(self, offsets: Iterable[int]) -> tuple[set[str], set[str], set[str]]:
        """Returns the variables that these instructions read, those that they write, and the attributes they name."""
        read, written, attributes = set[str](), set[str](), set[str]()
        for instruction in map(self._at.__getitem__, offsets):
            reads, writes = _uses(instruction)
            read |= reads
            written |= writes
            if instruction.opname.endswith(("_ATTR", "_METHOD")):
                attributes.add(instruction.argval)
            elif inspect.iscode(instruction.argval):
                inner = program_of(instruction.argval)
                read |= inner.globals_read
                written |= inner.globals_written
                attributes |= set(inner.code.co_names)
        return read, written, attributes

    @functools.cached_property
    def globals_read(self) -> Names:
        """The globals that this code reads, or a function or class within it."""
        return self._globals("LOAD_GLOBAL", "LOAD_NAME") | self.read_by_nested

    @functools.cached_property
    def globals_written(self) -> Names:
        return self._globals("STORE_GLOBAL").union(*(each.globals_written for each in self._nested()))

    @functools.cached_property
    def read_by_nested(self) -> Names:
        return Names().union(*(each.globals_read for each in self._nested()))

    @functools.cached_property
    def written(self) -> Names:
        return Names(self.names(self._offsets)[1])

    def is_live(self, name: str, offset: int) -> bool:
        """Returns whether the variable may be read, from this instruction on, before it is written."""
        if name in self.code.co_cellvars or name in self.code.co_freevars or _READS_ANY & set(self.code.co_names):
            return True
        is_shared = not self.code.co_flags & inspect.CO_OPTIMIZED and name in self.read_by_nested
        return is_shared or name in self._live[self.instruction(offset).offset]

    def read_before_rewriting(self, name: str, loop: int) -> set[str] | None:
        """Returns the variables that a loop's body reads before it writes this one, or None if it may not write it."""
        if self._at[loop].opname != "FOR_ITER" or name in self._live[self._successors(loop)[0]]:
            return None
        waiting, seen, read = self._successors(loop)[:1], set(), set[str]()
        for offset in waiting:
            if offset == loop:
                return None
            if offset in self.body(loop) and offset not in seen and name not in _uses(self._at[offset])[1]:
                seen.add(offset)
                read |= self.names([offset])[0]
                waiting += self._successors(offset)
        return read

    @functools.cached_property
    def _live(self) -> dict[int, Names]:
        live, has_grown = dict.fromkeys(self._offsets, Names()), True
        steps = [(at, *_uses(self._at[at]), self._successors(at)) for at in reversed(self._offsets)]
        while has_grown:
            has_grown = False
            for offset, reads, writes, successors in steps:
                names = Names().union(*(live[each] for each in successors)) - writes | reads
                has_grown |= names != live[offset]
                live[offset] = names
        return live

    def _successors(self, offset: int) -> list[int]:
        instruction, index = self._at[offset], bisect.bisect_right(self._offsets, offset)
        following = [] if instruction.opname.startswith(_ENDS) else self._offsets[index : index + 1]
        following += [instruction.argval] if instruction.opcode in dis.hasjrel else []
        return following + ([self._handlers[offset]] if offset in self._handlers else [])

    def _globals(self, *opnames: str) -> Names:
        return Names(each.argval for each in self._at.values() if each.opname in opnames)

    def _nested(self) -> list["Program"]:
        return [program_of(each) for each in self.code.co_consts if inspect.iscode(each)]


def program_of(code: CodeType) -> Program:
    return _program_of(code, code.co_filename)  # Code objects of two files can be equal.


@functools.cache
def _program_of(code: CodeType, file: str) -> Program:
    return Program(code)


def _uses(instruction: dis.Instruction) -> tuple[Names, Names]:
    """Returns the variables that an instruction needs, and those that it writes."""
    opname, value = instruction.opname, instruction.argval
    if not opname.startswith(("LOAD_", "STORE_", "DELETE_")) or not any(scope in opname for scope in _SCOPES):
        return Names(), Names()
    names = value if isinstance(value, tuple) else (value,)
    if opname == "STORE_FAST_LOAD_FAST":
        return Names(names[1:]) - Names(names[:1]), Names(names[:1])
    return (Names(), Names(names)) if opname.startswith("STORE_") else (Names(names), Names())

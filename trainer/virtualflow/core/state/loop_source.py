"""What the source of a script's loop shows of ways in which workers would part, before any has."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from types import CodeType

_CLOCK = re.compile(r"\b((time|perf_counter|monotonic)(_ns)?|now|utcnow|default_timer)\(")
_CHIEF = re.compile(r"[\w.]*is_chief\(\)")
_OTHER_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


@functools.lru_cache(64)
def obstacle_in(code: CodeType, file: str, line: int) -> str | None:
    """Explains what is wrong with the `for` statement at this line. Without its source, nothing is found."""
    for loop, following in _loops_at(file, line):
        return next(_other_exits(loop, following), None) or next(_lone_decisions(loop), None)
    return None


@functools.lru_cache(64)
def computed_from_chief(code: CodeType, file: str, line: int) -> set[str]:
    """Returns the variables to which the `for` statement at this line assigns something made of `vf.is_chief()`."""
    statements = (node for loop, _ in _loops_at(file, line) for node, _, _ in _statements(loop))
    pairs = [(target, node.value) for node in statements if isinstance(node, ast.Assign) for target in node.targets]
    for target, value in pairs:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs += zip(target.elts, value.elts, strict=False)
    return {target.id for target, value in pairs if isinstance(target, ast.Name) and _fixes_answer(value)}


def _fixes_answer(value: ast.expr) -> bool:
    """`due and vf.is_chief()` gives the answer itself, which asks again whenever it is tested."""
    if isinstance(value, ast.BoolOp):
        return any(map(_asks_for_chief, value.values[:-1])) or _fixes_answer(value.values[-1])
    return _asks_for_chief(value) and not _CHIEF.fullmatch(ast.unparse(value))


def _asks_for_chief(node: ast.AST) -> bool:
    """A function that is given the answer, as in `validate(verbose=vf.is_chief())`, need not compute from it."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) not in ("bool", "int"):
        return bool(_CHIEF.fullmatch(ast.unparse(node)))
    return any(map(_asks_for_chief, ast.iter_child_nodes(node)))


def _loops_at(file: str, line: int) -> Iterator[tuple[ast.For, list[ast.stmt]]]:
    """Yields the `for` statement at this line, if its source is there, with the statement that follows it."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return
    for owner in ast.walk(tree):
        for block in (value for _, value in ast.iter_fields(owner) if isinstance(value, list)):
            for index, loop in enumerate(block):
                if isinstance(loop, ast.For) and loop.lineno <= line <= (loop.iter.end_lineno or 0):
                    ending = [ast.Return(None)] if isinstance(owner, ast.FunctionDef) else []
                    yield loop, [*block[index + 1 :], *ending][:1]


def _other_exits(loop: ast.For, following: list[ast.stmt]) -> Iterator[str]:
    """A worker that finds the loop finished goes on from its end, wherever the others went."""
    missed = "A worker that joins after this loop goes on from its end, and would miss {}. Use a plain `break`."
    for node, loops, _ in _statements(loop):
        if isinstance(node, ast.Return) and (loop.orelse or [ast.dump(node)] != list(map(ast.dump, following))):
            yield missed.format(f"the `return` in line {node.lineno}")
        if isinstance(node, ast.Break) and loops == 0 and loop.orelse:
            yield missed.format(f"that the `break` in line {node.lineno} skips the loop's `else`")


def _lone_decisions(loop: ast.For) -> Iterator[str]:
    """Finds a `break` that not all workers take, and a best value that only the chief keeps, which the next lacks."""
    statements = list(_statements(loop))
    assigned = [(node, tests) for node, _, tests in statements if isinstance(node, ast.Assign)]
    clocks = {name for node, _ in assigned if _CLOCK.search(ast.unparse(node.value)) for name in _targets(node)}
    for node, loops, tests in statements:
        if not (chiefs := [depth for test, depth in tests if "is_chief" in ast.unparse(test)]):
            is_timed = any(_CLOCK.search(ast.unparse(test)) or clocks & _names(test) for test, _ in tests)
            if isinstance(node, ast.Break) and is_timed:
                yield (
                    f"The `break` in line {node.lineno} depends on a clock, so workers would stop at different steps. "
                    "Stop after a number of steps, or suspend the job from outside."
                )
            continue
        if isinstance(node, ast.Break) and loops == chiefs[-1]:
            yield f"Only the chief takes the `break` in line {node.lineno}. Decide that on all workers."
        if isinstance(node, ast.Assign) and not clocks & (_targets(node) | _names(node.value)):
            compared = {name for test, _ in tests for name in _names(test)}
            for name in sorted(_targets(node) & compared):
                if not any(name in _targets(each) and each.lineno < node.lineno for each, _ in assigned):
                    yield (
                        f"Only the chief changes {name}, in line {node.lineno}, so a worker that takes its place would "
                        "decide by an old value. Change it on all workers, and keep only the saving under is_chief()."
                    )


def _statements(loop: ast.For) -> Iterator[tuple[ast.AST, int, list[tuple[ast.expr, int]]]]:
    """Yields each statement of the body, the number of inner loops around it, and its `if` tests with theirs."""
    waiting: list[tuple[ast.AST, int, list[tuple[ast.expr, int]]]] = [(each, 0, []) for each in loop.body]
    for node, loops, tests in waiting:
        yield node, loops, tests
        for child in () if isinstance(node, _OTHER_SCOPES) else ast.iter_child_nodes(node):
            if isinstance(node, ast.If) and child in node.body:
                waiting.append((child, loops, [*tests, (node.test, loops)]))
            elif not isinstance(child, ast.expr):
                waiting.append((child, loops + (isinstance(node, ast.For | ast.While) and child in node.body), tests))


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _targets(node: ast.Assign) -> set[str]:
    names = (each for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}

"""A small stack machine that runs decoded bytecode on the walk's values."""

from __future__ import annotations

import builtins
import collections.abc
import importlib.util
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._base.code import Code
from ..._base.paths import IMPORTED, AccessPath
from ..._base.static import MISSING
from . import attributes, protocols, rules
from .decode import Op, decode
from .polyfills import builtins as builtin_polyfills
from .state import Branch, Walk
from .values import (
    NULL,
    UNKNOWN,
    CannotFollow,
    Cell,
    Function,
    Keywords,
    NativeMethod,
    Object,
    Raised,
    ReachedBreak,
    Tensor,
    Value,
    run_builtin,
)


class Machine:
    """One call of one function. `do_x` performs the operation `x` of `decode`."""

    def __init__(self, walk: Walk, function: Function, variables: Keywords) -> None:
        self.walk = walk
        self.code = function.code
        self.globals = function.globals
        if self.code not in walk.shared_work.programs:
            walk.shared_work.programs[self.code] = decode(self.code)
        self.ops, self.index = walk.shared_work.programs[self.code]
        self.cells: dict[str, Cell] = collections.defaultdict(Cell)
        self.cells.update((name, Cell(value)) for name, value in variables.items())
        self.cells.update(zip(self.code.co_freevars, function.closure, strict=False))
        if walk.frames:
            for name in self.code.co_cellvars:
                walk.heap.track(self.cells[name], is_created=True)
        self.stack: list[Any] = []
        self.blocks: list[tuple[int, int, int]] = []
        self.yielded: Iterable[Value] | None = None
        self.handling: type = RuntimeError
        self.next = 0
        self.result = MISSING

    @property
    def line(self) -> int:
        return int(self.ops[self.next - 1].line)

    @property
    def upcoming_index(self) -> int | None:
        """Return `n` if the next thing that the code does is `[n]`, with a constant integer."""
        ops = self.ops[self.next : self.next + 2]
        if len(ops) < 2 or ops[0].name not in ("const", "literal"):
            return None
        is_indexing = ops[1].name == "operator" and ops[1].args[0] is operator.getitem
        return ops[0].args[0] if is_indexing and type(ops[0].args[0]) is int else None

    def run(self) -> Value:
        """Run the function to its end, and return its result."""
        if self.code.co_flags & inspect.CO_GENERATOR:
            # 2.3 ran a generator to its end when it was called.
            return protocols.run_ahead(self.generate())
        self.resume()
        result: Value = self.result
        return result

    def generate(self) -> Iterator[Value]:
        """Yield what the generator yields."""
        while self.result is MISSING:
            self.resume()
            yielded = self.yielded
            self.yielded = None
            yield from yielded or ()

    def resume(self) -> None:
        """Run the function until it returns or yields."""
        walk = self.walk
        ends_at_break = not walk.frames and walk.trace.frame.break_line is not None
        walk.enter(self)
        while self.result is MISSING and self.yielded is None:
            op = self.ops[self.next]
            if ends_at_break and walk.cursor.finished:
                self.stop_at_break(op)
            self.next += 1
            walk.count_step()
            try:
                _OPERATIONS[op.name](self, *op.args)
            except Raised as raised:
                self.unwind(op, raised)
        walk.frames.pop()

    def stop_at_break(self, op: Op) -> None:
        """Raise ReachedBreak at the instruction that broke the graph, or else on its line."""
        frame = self.walk.trace.frame
        places = [self.index[offset] for offset in frame.break_offsets]
        is_past = all(place < self.next for place in places)
        if self.next in places or (is_past and op.line == frame.break_line):
            raise ReachedBreak
        self.walk.is_near_break |= op.line == frame.break_line

    def unwind(self, op: Op, raised: Raised) -> None:
        """Jump to the handler of an exception, or pass the exception on to the caller."""
        handler = self.blocks.pop() if self.blocks else op.handler
        if handler is None:
            self.walk.frames.pop()
            raise raised
        target, depth, count = handler
        self.handling = raised.args[0]
        self.stack[depth:] = [Object(self.handling)] * count
        self.do_jump(target)

    def take(self, count: int) -> list[Any]:
        """Pop so many values, and return them with the deepest first."""
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return values

    # The stack

    def do_const(self, value: Value) -> None:
        self.stack.append(value)

    def do_literal(self, value: Value) -> None:
        self.stack.append(self.walk.heap.load_realised(value) if callable(value) else value)

    def do_pop(self) -> None:
        self.stack.pop()

    def do_copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def do_swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    # Variables

    def do_load(self, name: str) -> None:
        value = self.cells[name].value
        self.stack.append(UNKNOWN if value is MISSING else value)

    def do_store(self, name: str, shared: bool = False) -> None:
        value = self.stack.pop()
        if isinstance(value, Cell):
            self.cells[name] = value
            return
        if self.cells[name].value is MISSING:  # At a break, variables go by their first assignment.
            self.cells[name] = self.cells.pop(name)
        self.cells[name].value = rules.store(self.walk, value, shared=shared)

    def do_store_shared(self, name: str) -> None:
        self.do_store(name, shared=True)

    def do_delete(self, name: str) -> None:
        self.cells[name].value = MISSING

    def do_cell(self, name: str) -> None:
        self.stack.append(self.cells[name])

    def do_shadow(self, name: str) -> None:
        """Set a variable aside while an inlined comprehension uses its name."""
        self.stack.append(self.cells.pop(name, Cell()))

    def do_global(self, name: str) -> None:
        walk = self.walk
        assigned = walk.heap.globals.get((id(self.globals), name))
        value = assigned.value if assigned else MISSING
        if value is MISSING and name in self.globals:
            path = AccessPath(None, "global", name)
            if self.globals is not walk.trace.frame.globals:
                path = AccessPath(_imported(self.globals.get("__name__", "")), "attr", name)
            value = walk.heap.load(self.globals[name], path)
        elif value is MISSING:
            value = walk.heap.load(vars(builtins)[name]) if name in vars(builtins) else UNKNOWN
        self.stack.append(rules.load_global_or_attribute(walk, value))

    def do_store_global(self, name: str) -> None:
        value = rules.store(self.walk, self.stack.pop(), shared=False)
        self.walk.heap.assign_global(self.globals, name, value)

    def do_delete_global(self, name: str) -> None:
        self.walk.heap.assign_global(self.globals, name, UNKNOWN)

    def do_import(self, name: str) -> None:
        level, members = self.take(2)
        name = importlib.util.resolve_name("." * level + name, self.globals.get("__package__"))
        if name not in sys.modules:  # Dynamo has imported whatever can be.
            raise Raised(ModuleNotFoundError)
        name = name if members else name.partition(".")[0]
        self.stack.append(self.walk.heap.load_realised(sys.modules[name], _imported(name)))

    # Objects and operators

    def do_attribute(self, name: str) -> None:
        (target,) = rules.operands(self.walk, self.stack.pop())
        self.stack.append(attributes.get(self.walk, target, name))

    def do_store_attribute(self, name: str) -> None:
        target, value = rules.operands(self.walk, *self.take(2)[::-1])
        attributes.assign(self.walk, target, name, value)

    def do_store_item(self) -> None:
        value, target, key = self.take(3)
        target, key = rules.operands(self.walk, target, key)
        protocols.store_item(self.walk, target, key, value)

    def do_operator(self, function: Code, count: int) -> None:
        given = self.take(count)
        if not function.__name__.endswith("item"):
            rules.compute_with(self.walk, *given)
        values = rules.operands(self.walk, *given)
        self.stack.append(protocols.operate(self.walk, function, *values))

    def do_negate(self) -> None:
        answer = protocols.truth(self.walk, *rules.operands(self.walk, self.stack.pop()))
        self.stack.append(run_builtin(operator.not_, answer))

    def do_is(self, inverted: bool) -> None:
        answer = protocols.is_same(*rules.operands(self.walk, *self.take(2)))
        self.stack.append(run_builtin(operator.ne, answer, inverted))

    def do_contains(self, inverted: bool) -> None:
        item, container = self.take(2)
        container, realised_item = rules.operands(self.walk, container, item)
        if type(protocols.content(container)) in (list, tuple):
            rules.compute_with(self.walk, item)
        answer = protocols.contains(self.walk, container, realised_item)
        self.stack.append(run_builtin(operator.ne, answer, inverted))

    def do_build(self, kind: str, count: int) -> None:
        items = self.take(count)
        if kind in ("set", "slice", "string"):
            items = rules.operands(self.walk, *items)
        elif kind == "dict":
            items[::2] = [rules.as_constant(self.walk, key) for key in items[::2]]
        self.stack.append(run_builtin(_BUILDERS[kind], items))

    def do_grow(self, method: str, depth: int) -> None:
        args = self.take(2 if method == "__setitem__" else 1)
        self.walk.call(NativeMethod(method), [self.stack[-depth], *args])

    def do_unpack(self, before: int, after: int | None) -> None:
        (whole,) = rules.operands(self.walk, self.stack.pop())
        items = protocols.unpack(self.walk, whole, before + (after or 0))
        if after is not None:
            items[before : len(items) - after] = [items[before : len(items) - after]]
        elif len(items) != before:
            raise Raised(ValueError)
        self.stack.extend(reversed(items))

    def do_match(self, kind: str) -> None:
        cls = protocols.type_of(*rules.operands(self.walk, self.stack[-1]))
        self.stack.append(
            cls is not str and run_builtin(issubclass, cls, getattr(collections.abc, kind))
        )

    def do_match_keys(self, _: int) -> None:
        walk = self.walk
        (subject, keys) = rules.operands(self.walk, *self.stack[-2:])
        matches = all(protocols.contains(walk, subject, key) for key in keys)
        items = (protocols.operate(walk, operator.getitem, subject, key) for key in keys)
        self.stack.append(tuple(items) if matches else None)

    def do_without_keys(self) -> None:
        keys = self.stack.pop()
        subject = protocols.mapping(self.walk, self.stack[-1])
        self.stack.append({key: item for key, item in subject.items() if key not in keys})

    def do_match_class(self, positional: int) -> None:
        walk = self.walk
        (subject, cls, names) = rules.operands(self.walk, *self.take(3))
        captured: tuple[Value, ...] | None = None
        if builtin_polyfills.is_instance(walk, subject, cls):
            if positional and not isinstance(subject, Object):
                captured = (subject,)
            else:
                leading = attributes.get(walk, cls, "__match_args__") if positional else ()
                names = (*protocols.unpack(walk, leading)[:positional], *names)
                captured = tuple(attributes.get(walk, subject, name) for name in names)
        self.stack.append(captured)

    # Calls

    def do_builtin(self, function: Code, count: int) -> None:
        self.stack.append(self.walk.call(self.walk.heap.load_realised(function), self.take(count)))

    def do_call(self, count: int, slots: int, has_keywords: bool) -> None:
        names = self.stack.pop() if has_keywords else ()
        kwargs = dict(zip(names, self.take(len(names)), strict=True))
        self.invoke(self.take(slots + count - len(names)), kwargs)

    def do_call_starred(self, slots: int) -> None:
        args, kwargs = rules.operands(self.walk, *self.take(2))
        kwargs = {} if kwargs is NULL else protocols.mapping(self.walk, kwargs)
        self.invoke([*self.take(slots), *protocols.unpack(self.walk, args, 1)], kwargs)

    def invoke(self, values: list[Value], kwargs: Keywords) -> None:
        function, *args = (value for value in values if value is not NULL)
        self.stack.append(self.walk.call(function, args, kwargs))

    def do_function(self) -> None:
        self.stack.append(Function(self.stack.pop(), self.globals))

    def do_equip(self, flag: int) -> None:
        """Give a new function its defaults or its closure."""
        value, function = self.take(2)
        if name := {1: "defaults", 2: "keyword_defaults", 8: "closure"}.get(flag):
            setattr(function, name, value)
        self.stack.append(function)

    def do_enter(self) -> None:
        (manager,) = rules.operands(self.walk, self.stack.pop())
        self.stack.append(attributes.get(self.walk, manager, "__exit__"))
        self.invoke([attributes.get(self.walk, manager, "__enter__")], {})

    # Control flow

    def do_jump(self, target: int) -> None:
        self.next = self.index[target]

    def do_branch(self, when: bool, target: int) -> None:
        value = rules.branch(self.walk, self.stack.pop())
        answer = protocols.truth(self.walk, value)
        if answer is UNKNOWN:
            jumps = self.guess(self.index[target], on_data=isinstance(value, Tensor))
        else:
            jumps = answer == when
        if jumps:
            self.do_jump(target)

    def guess(self, target: int, on_data: bool) -> bool:
        """Return whether to jump on an unknown condition. A branch that raises is never chosen."""
        for arm, jumps in ((self.next, True), (target, False)):
            for op in self.ops[arm : arm + 100]:
                if op.name == "raise":
                    return jumps
                if op.name in ("branch", "jump", "return", "next", "store"):
                    break
        if on_data and self.walk.cursor.finished:
            raise ReachedBreak
        return self.walk.choose(Branch(self.code, self.line, self.next))

    def do_next(self, target: int, leaves_iterator: bool) -> None:
        item = next(protocols.iterate(self.walk, rules.operand(self.walk, self.stack[-1])), MISSING)
        self.stack.append(item)
        if item is MISSING:
            self.take(0 if leaves_iterator else 2)
            self.do_jump(target)

    def do_return(self) -> None:
        self.result = self.stack.pop()

    def do_yield(self) -> None:
        self.yielded = [self.stack.pop()]
        self.stack.append(None)

    def do_yield_from(self) -> None:
        self.yielded = protocols.iterate(self.walk, rules.operand(self.walk, self.stack[-2]))

    def do_push_block(self, target: int, above: int = 0) -> None:
        self.blocks.append((target, len(self.stack) - above, 6))

    def do_pop_block(self) -> None:
        self.blocks.pop()

    def do_raise(self, count: int) -> None:
        if not count:
            raise Raised(self.handling)
        error = rules.operand(self.walk, self.take(count)[0])
        if not isinstance(error, Object):
            raise CannotFollow("it raises an unknown exception")
        raise Raised(error.live if error.cls is type else error.cls)

    def do_unknown(self, name: str) -> None:
        raise CannotFollow(f"the instruction {name} is not supported")


def _imported(module_name: str) -> AccessPath:
    return AccessPath(None, "global", IMPORTED + module_name.replace(".", "_dot_"))


_OPERATIONS = {name[3:]: do for name, do in vars(Machine).items() if name.startswith("do_")}
_BUILDERS: dict[str, Callable[..., object]] = {
    "tuple": tuple,
    "list": list,
    "set": set,
    "string": "".join,
    "slice": lambda items: slice(*items),
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "keyed": lambda items: dict(zip(items[-1], items[:-1], strict=True)),
}

"""Methods that are not walked into: those written in C, and the `forward` of torch's layers."""

from __future__ import annotations

import collections

from ...._base.static import MISSING, inherits
from .. import attributes, protocols, rules, tensors
from ..state import Walk
from ..values import CONSTANTS, CannotFollow, Object, Tensor, Value, run_builtin
from . import modules


def call(walk: Walk, name: str, receiver: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Call the named method of a value."""
    receiver = rules.operand(walk, receiver)
    if isinstance(receiver, Tensor):
        return tensors.method(walk, name, receiver, *args, **kwargs)
    if isinstance(receiver, Object):
        if name == "forward":
            return modules.call_forward(walk, receiver, args, kwargs)
        if name == "__getattribute__":
            return attributes.lookup(walk, receiver, str(args[0]))
        if name == "__setattr__":
            attributes.overwrite(walk, receiver, str(args[0]), args[1])
            return None
        if name == "__init__" and inherits(receiver.cls, collections.defaultdict) and args:
            receiver.fields["default_factory"] = args[0]
            args = args[1:]
        if receiver.content is MISSING:
            return None if name == "__init__" else rules.opaque_call(walk, args, kwargs)
        receiver = receiver.content
    if type(receiver) is dict and name in ("move_to_end", "popitem"):
        ordered = collections.OrderedDict(receiver)
        args, kwargs = rules.as_constant(walk, (args, kwargs))
        result = run_builtin(getattr(ordered, name), *args, **kwargs)
        receiver.clear()
        receiver.update(ordered)
        return result
    if type(receiver) is list and name == "sort":
        ranked = walk.call(walk.heap.load_realised(sorted), [receiver], kwargs)
        receiver[:] = protocols.unpack(walk, ranked)
        return None
    if not hasattr(receiver, name):
        raise CannotFollow(f"the method {name} is not supported")
    if type(receiver) in CONSTANTS or name in ("index", "count", "remove", "add"):
        args, kwargs = rules.as_constant(walk, (args, kwargs))
        receiver = rules.as_constant(walk, receiver) if name in ("index", "count") else receiver
    elif args and name in ("update", "__init__") and type(receiver) is dict:
        args = (protocols.mapping(walk, args[0]),)
    elif args and name in ("update", "__init__", "extend", "extendleft"):
        args = (protocols.unpack(walk, args[0]), *args[1:])
    elif args and not name.startswith("append"):
        args = (rules.as_constant(walk, args[0]), *args[1:])
    return run_builtin(getattr(receiver, name), *args, **kwargs)

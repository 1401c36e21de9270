"""Translate the bytecode of Python 3.10 to 3.14 into the few operations of `machine`.

All that differs between Python versions is here. The stack keeps the interpreter's own depth,
NULL entries included, because exception tables count on it.
"""

from __future__ import annotations

import dis
import operator
import sys
from dis import Instruction
from types import CodeType
from typing import Any, NamedTuple

from .values import NULL, UNKNOWN

PYTHON = sys.version_info[:2]
Step = tuple[Any, ...]


class Op(NamedTuple):
    name: str
    args: tuple[object, ...]
    line: int
    # Where an exception goes: the offset, the stack's depth there, and how many values it adds.
    handler: tuple[int, int, int] | None


class Program(NamedTuple):
    ops: list[Op]
    # Jumps name bytecode offsets. This gives each offset's place in `ops`.
    places: dict[int, int]


_SYMBOLS = "+ - * / // % ** @ << >> & | ^".split()  # noqa: SIM905
_FUNCTIONS = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()  # noqa: SIM905
_WORDS = (  # noqa: SIM905
    "ADD SUBTRACT MULTIPLY TRUE_DIVIDE FLOOR_DIVIDE MODULO POWER MATRIX_MULTIPLY LSHIFT RSHIFT "
    "AND OR XOR"
).split()
_OPERATORS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge", "[]": "getitem"}
_OPERATORS |= dict(zip(_SYMBOLS, _FUNCTIONS, strict=True))
_OPERATORS |= {f"{symbol}=": f"i{_OPERATORS[symbol]}" for symbol in _SYMBOLS}
_UNARY = {"NEGATIVE": "neg", "POSITIVE": "pos", "INVERT": "invert"}


def _operator(name: str, count: int = 2) -> list[Step]:
    return [("operator", getattr(operator, f"__{name}__"), count)]


_POP: Step = ("pop",)
_NULL: Step = ("const", NULL)
_NOTHING = ["NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS", "GEN_START"]
_NOTHING += ["NOT_TAKEN", "TO_BOOL", "KW_NAMES"]

# Instructions whose argument does not matter.
_FIXED: dict[str, list[Step]] = {
    **{name: [] for name in _NOTHING},
    **{f"UNARY_{word}": _operator(name, 1) for word, name in _UNARY.items()},
    **{f"BINARY_{word}": _operator(name) for word, name in zip(_WORDS, _FUNCTIONS, strict=True)},
    **{f"INPLACE_{w}": _operator(f"i{name}") for w, name in zip(_WORDS, _FUNCTIONS, strict=True)},
    "UNARY_NOT": [("negate",)],
    "POP_TOP": [_POP],
    "POP_ITER": [_POP],
    "END_FOR": [_POP] * (2 if PYTHON == (3, 12) else 1),
    "END_SEND": [("swap", 2), _POP],
    "DUP_TOP": [("copy", 1)],
    "DUP_TOP_TWO": [("copy", 2)] * 2,
    "ROT_TWO": [("swap", 2)],
    "ROT_THREE": [("swap", 3), ("swap", 2)],
    "ROT_FOUR": [("swap", 4), ("swap", 3), ("swap", 2)],
    "PUSH_NULL": [_NULL],
    "BINARY_SUBSCR": _operator("getitem"),
    "BINARY_SLICE": [("build", "slice", 2), *_operator("getitem")],
    "STORE_SUBSCR": [("store_item",)],
    "STORE_SLICE": [("build", "slice", 2), ("store_item",)],
    "DELETE_SUBSCR": [*_operator("delitem"), _POP],
    "DELETE_ATTR": [_POP],
    "LIST_TO_TUPLE": [("builtin", tuple, 1)],
    "GET_LEN": [("copy", 1), ("builtin", len, 1)],
    "GET_ITER": [("builtin", iter, 1)],
    "GET_YIELD_FROM_ITER": [("builtin", iter, 1)],
    "RETURN_VALUE": [("return",)],
    "RETURN_GENERATOR": [("const", None)],
    "YIELD_VALUE": [("yield",)],
    "YIELD_FROM": [("yield_from",), _POP],
    "FORMAT_SIMPLE": [("builtin", format, 1)],
    "FORMAT_WITH_SPEC": [("builtin", format, 2)],
    "CONVERT_VALUE": [("builtin", str, 1)],
    "BEFORE_WITH": [("enter",)],
    "POP_BLOCK": [("pop_block",)],
    "LOAD_ASSERTION_ERROR": [("literal", AssertionError)],
    "PUSH_EXC_INFO": [("copy", 1)],
    "POP_EXCEPT": [_POP] * (3 if PYTHON == (3, 10) else 1),
    "CHECK_EXC_MATCH": [("copy", 2), ("swap", 2), ("builtin", isinstance, 2)],
    "WITH_EXCEPT_START": [("const", False)],
    "RERAISE": [("raise", 1)],
    "MATCH_SEQUENCE": [("match", "Sequence")],
    "MATCH_MAPPING": [("match", "Mapping")],
    "COPY_DICT_WITHOUT_KEYS": [("without_keys",)],
}
_NAMED = {
    "LOAD_DEREF": "load",
    "STORE_FAST": "store",
    "STORE_DEREF": "store_shared",
    "DELETE_FAST": "delete",
    "DELETE_DEREF": "delete",
    "LOAD_CLOSURE": "cell",
    "LOAD_FAST_AND_CLEAR": "shadow",
    "STORE_GLOBAL": "store_global",
    "DELETE_GLOBAL": "delete_global",
    "STORE_ATTR": "store_attribute",
    "IMPORT_NAME": "import",
    "LOAD_CONST": "literal",
    "LOAD_SMALL_INT": "const",
    "COPY": "copy",
    "SWAP": "swap",
    "RAISE_VARARGS": "raise",
    "SETUP_FINALLY": "push_block",
    "SET_FUNCTION_ATTRIBUTE": "equip",
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD"), "jump"),
    "JUMP_BACKWARD_NO_INTERRUPT": "jump",
}
_GROW = {"LIST_APPEND": "append", "LIST_EXTEND": "extend", "SET_ADD": "add", "SET_UPDATE": "update"}
_GROW |= {"DICT_UPDATE": "update", "DICT_MERGE": "update", "MAP_ADD": "__setitem__"}
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)


def decode(code: CodeType) -> Program:
    """Return a function's bytecode as the machine's operations."""
    bytecode = dis.Bytecode(code)
    instructions = [i for i in bytecode if i.opname != "CACHE"]
    lines = {
        offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)
    }
    handlers = {
        offset: (entry.target, entry.depth, 1 + entry.lasti)
        for entry in getattr(bytecode, "exception_entries", ())
        for offset in range(entry.start, entry.end, 2)
    }
    if PYTHON == (3, 10):
        _swap_statically(instructions)
    program = Program([], {})
    keywords: object = None
    for instruction in instructions:
        offset = instruction.offset
        program.places[offset] = len(program.ops)
        if instruction.opname == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        if instruction.opname == "CALL" and keywords:
            steps: list[Step] = [("const", keywords), ("call", instruction.arg, 2, True)]
            keywords = None
        else:
            steps = _translate(instruction, code)
        line = lines.get(offset) or code.co_firstlineno
        program.ops.extend(Op(step[0], step[1:], line, handlers.get(offset)) for step in steps)
    return program


def _swap_statically(instructions: list[Instruction]) -> None:
    """Compile `a, b = c, d` as 3.11 does, which stores `b` first. The reference ran on 3.11."""
    for start, instruction in enumerate(instructions):
        for rotations in (["ROT_TWO"], ["ROT_THREE", "ROT_TWO"]):
            if instruction.opname != rotations[0]:
                continue
            first = start + len(rotations)
            stop = first + len(rotations) + 1
            stores = instructions[first:stop]
            if [i.opname for i in instructions[start:first]] == rotations and all(
                i.opname in ("STORE_FAST", "POP_TOP") for i in stores
            ):
                moved = [i._replace(opname="NOP") for i in instructions[start:first]] + stores[::-1]
                for position, new in enumerate(moved, start):
                    instructions[position] = new._replace(offset=instructions[position].offset)


def _translate(instruction: Instruction, code: CodeType) -> list[Step]:
    """Return the operations for one instruction."""
    name = instruction.opname
    value = instruction.argval
    arg = instruction.arg or 0
    if name in _FIXED:
        return _FIXED[name]
    if name in _NAMED:
        return [(_NAMED[name], value)]
    if name in _GROW:
        return [("grow", _GROW[name], arg)]
    if "_FAST" in name:  # From 3.13, one instruction may hold two loads or stores.
        verbs = [word for word in name.lower().split("_") if word in ("load", "store")]
        cells = code.co_cellvars + code.co_freevars
        return [
            ("cell" if verb == "load" and local in cells else verb, local)
            for verb, local in zip(verbs, value if len(verbs) > 1 else [value], strict=True)
        ]
    if name.startswith("POP_JUMP"):
        test: list[Step] = [("const", None), ("is", False)] if name.endswith("NONE") else []
        return [*test, ("branch", name.endswith(("IF_TRUE", "IF_NONE")), value)]
    match name:
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [("copy", 1), ("branch", "TRUE" in name, value), _POP]
        case "JUMP_IF_NOT_EXC_MATCH":
            return [("builtin", isinstance, 2), ("branch", False, value)]
        case "FOR_ITER":
            return [("next", value, PYTHON >= (3, 12))]
        case "SEND":
            return [("yield_from",), *_step_if(PYTHON == (3, 11), _POP), ("jump", value)]
        case "ROT_N":
            return [("swap", depth) for depth in range(arg, 1, -1)]
        case "RETURN_CONST":
            return [("literal", value), ("return",)]
        case "LOAD_COMMON_CONSTANT":
            return [("literal", _COMMON_CONSTANTS[arg])]
        case "LOAD_GLOBAL":
            null = [_NULL] if PYTHON >= (3, 11) and arg & 1 else []
            return [*null, ("global", value)] if PYTHON < (3, 13) else [("global", value), *null]
        case "LOAD_ATTR":
            return [("attribute", value), *_step_if(PYTHON >= (3, 12) and arg & 1, _NULL)]
        case "LOAD_METHOD":
            return [("attribute", value), _NULL]
        case "LOAD_SPECIAL":
            return [("attribute", instruction.argrepr), _NULL]
        case "LOAD_SUPER_ATTR":
            return [("call", 2, 1, False), ("attribute", value), *_step_if(arg & 1, _NULL)]
        case "IMPORT_FROM":
            return [("copy", 1), ("attribute", value)]
        case "BINARY_OP":
            return _operator(_OPERATORS[instruction.argrepr])
        case "COMPARE_OP":
            return _operator(_OPERATORS[value])
        case "IS_OP" | "CONTAINS_OP":
            return [(name.removesuffix("_OP").lower(), bool(arg))]
        case "CALL" | "CALL_METHOD" | "CALL_KW":
            return [("call", arg, 2, name == "CALL_KW")]
        case "CALL_FUNCTION" | "CALL_FUNCTION_KW":
            return [("call", arg, 1, name.endswith("KW"))]
        case "CALL_FUNCTION_EX":
            no_keywords = PYTHON < (3, 14) and not arg & 1
            return [*_step_if(no_keywords, _NULL), ("call_starred", 1 if PYTHON == (3, 10) else 2)]
        case "CALL_INTRINSIC_1" if instruction.argrepr.endswith("LIST_TO_TUPLE"):
            return _FIXED["LIST_TO_TUPLE"]
        case "CALL_INTRINSIC_1" if instruction.argrepr.endswith("UNARY_POSITIVE"):
            return _FIXED["UNARY_POSITIVE"]
        case "CALL_INTRINSIC_1" if instruction.argrepr.endswith("STOPITERATION_ERROR"):
            return []
        case "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SET" | "BUILD_SLICE" | "BUILD_STRING":
            return [("build", name.removeprefix("BUILD_").lower(), arg)]
        case "BUILD_MAP":
            return [("build", "dict", 2 * arg)]
        case "BUILD_CONST_KEY_MAP":
            return [("build", "keyed", arg + 1)]
        case "UNPACK_SEQUENCE":
            return [("unpack", arg, None)]
        case "UNPACK_EX":
            return [("unpack", arg & 0xFF, arg >> 8)]
        case "FORMAT_VALUE":
            return [("builtin", format, 2 if arg & 4 else 1)]
        case "MAKE_FUNCTION":
            equip = [("equip", flag) for flag in (8, 4, 2, 1) if arg & flag]
            return [*_step_if(PYTHON == (3, 10), _POP), ("function",), *equip]
        case "SETUP_WITH":
            return [("enter",), ("push_block", value, 1)]
        case "MATCH_KEYS" | "MATCH_CLASS":
            return [(name.lower(), arg), *_match_flag()]
        case "LOAD_BUILD_CLASS":
            return [("const", UNKNOWN)]
    return [("unknown", name)]


def _step_if(condition: int, step: Step) -> list[Step]:
    """Return the step in a list if the condition holds, and otherwise an empty list."""
    return [step] if condition else []


def _match_flag() -> list[Step]:
    """Return the steps for the flag that Python 3.10 leaves above the result of a pattern."""
    return [("copy", 1), ("const", None), ("is", True)] if PYTHON == (3, 10) else []

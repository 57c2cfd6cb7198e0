"""What a statement does, as far as the objects that SQLAlchemy built it from can tell."""

from __future__ import annotations

from enum import Enum, IntEnum, auto
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import ColumnClause, TextClause, UpdateBase
from sqlalchemy.sql import expression, functions, visitors


class Wrote(IntEnum):
    NO = 0
    MAYBE = 1
    """SQL text or a function, about which only the server knows."""
    YES = 2


class Block(Enum):
    """The statements of `begin_nested()`."""

    OPEN = auto()
    RELEASE = auto()
    ROLL_BACK = auto()


_BLOCKS = {
    expression.SavepointClause: Block.OPEN,
    expression.ReleaseSavepointClause: Block.RELEASE,
    expression.RollbackToSavepointClause: Block.ROLL_BACK,
}
_selects: WeakKeyDictionary[Any, Wrote] = WeakKeyDictionary()


def kind_of(context: Any) -> Wrote | Block:
    """`context` is the execution context that SQLAlchemy's cursor events are given."""
    compiled = getattr(context, "compiled", None)
    if compiled is None:
        return Wrote.MAYBE
    if context.isinsert or context.isupdate or context.isdelete or context.isddl:
        return Wrote.YES
    if not getattr(compiled.statement, "is_select", False):
        return _BLOCKS.get(type(compiled.statement), Wrote.MAYBE)
    if (known := _selects.get(compiled)) is None:
        # The ORM adds expressions of its own, such as a `column_property`, when it compiles.
        whole = getattr(compiled.compile_state, "statement", compiled.statement)
        hides = any(map(_may_write, visitors.iterate(whole)))
        known = _selects[compiled] = Wrote.MAYBE if hides else Wrote.NO
    return known


def _may_write(part: object) -> bool:
    if isinstance(part, functions.FunctionElement):
        # SQLAlchemy has classes for the standard's functions, such as `count`, which only read.
        standard = isinstance(part, functions.GenericFunction)
        return not standard or not type(part).__module__.startswith("sqlalchemy.")
    if isinstance(part, ColumnClause):
        return part.is_literal and part.name not in ("*", "1")
    return isinstance(part, TextClause | UpdateBase)

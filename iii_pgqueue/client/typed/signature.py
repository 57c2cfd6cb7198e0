"""A task's arguments as a payload keyed by parameter name, and its result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cached_property
from inspect import Parameter
from typing import Any

from iii_pgqueue import codec
from iii_pgqueue.client.typed.annotations import resolve
from iii_pgqueue.client.typed.compare import Mismatch
from iii_pgqueue.client.typed.converter import Converter, converter_for
from iii_pgqueue.db.enqueue import OPTIONS
from iii_pgqueue.db.jobs import JobRecord
from iii_pgqueue.errors import InvalidInput, Reject

_RESULT = "return"  # no parameter can have this name
_RECORD = frozenset(field.name for field in fields(JobRecord) if field.default is MISSING)


class _Undefined(InvalidInput):
    """An annotation names something that its module may yet define."""


class Signature:
    def __init__(self, id: str, function: Callable[..., Any], local: Mapping[str, Any]) -> None:
        """`local` has the names in scope where it was registered, for annotations in text."""
        self._task, self._function, self._local = f"task {id!r}", function, local
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise InvalidInput(f"{self._task} has no signature; wrap it in a `def`") from None
        every = list(self._signature.parameters.values())
        for each in every:
            if each.kind is Parameter.VAR_POSITIONAL:
                raise InvalidInput(
                    f"{self._task} takes *{each.name}, but arguments are stored by name: "
                    "take a list instead"
                )
        named = [each for each in every if each.kind is not Parameter.VAR_KEYWORD]
        self._names = frozenset(each.name for each in named)
        self._required = frozenset(each.name for each in named if each.default is each.empty)
        self._positional = [each.name for each in named if each.kind is not Parameter.KEYWORD_ONLY]
        self._positional_only = [each for each in named if each.kind is Parameter.POSITIONAL_ONLY]
        self._enough = {
            count
            for count in range(len(self._positional) + 1)
            if self._required.issubset(self._positional[:count])
        }
        self._rest = every[-1].name if len(named) < len(every) else None
        with suppress(_Undefined):
            self._converters  # noqa: B018 - so that a type that can't be stored is refused now

    @cached_property
    def _converters(self) -> dict[str, Converter]:
        annotations = {name: each.annotation for name, each in self._signature.parameters.items()}
        converters = {}
        for name, annotation in (
            annotations | {_RESULT: self._signature.return_annotation}
        ).items():
            where = f"{self._task}: the annotation of {'its result' if name == _RESULT else name}"
            try:
                converters[name] = converter_for(resolve(annotation, self._function, self._local))
            except (NameError, AttributeError) as error:  # the latter, amid a circular import
                raise _Undefined(
                    f"{where} can't be read: {str(error).splitlines()[0]}. It is needed at run "
                    "time, so it can't be imported under TYPE_CHECKING alone"
                ) from None
            except (Mismatch, SyntaxError, TypeError) as error:
                raise InvalidInput(f"{where}: {error}") from None
        self._local = {}
        return converters

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The payload of a call, as JSON text."""
        values = dict(zip(self._positional, args), **kwargs)  # noqa: B905 - `strict` slows it
        # `Signature.bind` costs more than all the rest, so it sees only the doubtful calls.
        if (kwargs or len(args) not in self._enough) and (
            len(values) != len(args) + len(kwargs)
            or not self._required <= values.keys() <= self._names
            or self._positional_only
        ):
            self._check_call(args, kwargs)
        converters = self._converters
        for name, value in values.items():
            converter = converters[name if name in self._names else self._rest or name]
            if type(value) not in converter.unchanged:
                try:
                    values[name] = converter.dump(value)
                except Mismatch as mismatch:
                    raise InvalidInput(self._blame(mismatch, f"argument {name}")) from None
        try:
            return codec.encode(values, "the payload")
        except InvalidInput as error:
            for name, value in values.items():
                codec.encode(value, f"{self._task}: argument {name}")
            raise InvalidInput(f"{self._task}: {error}") from None

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            advice = ""
            if misplaced := [
                name for name in kwargs if name in OPTIONS and name not in self._names
            ]:
                advice = f"; options go in `using`, as in .using({misplaced[0]}=...).enqueue(...)"
            elif len(args) == 1 and type(args[0]) is dict and args[0].keys() >= self._required:
                advice = "; a task takes its own arguments, so for a dict of them pass **payload"
            raise InvalidInput(f"{self._task}: {error}{advice}") from None
        for each in self._positional_only:
            if each.name in kwargs:
                raise InvalidInput(f"{self._task}: {each.name} can only be given by position")

    def run(self, payload: Any) -> Any:
        """Call the function with the arguments in a stored payload, which this may change."""
        if type(payload) is not dict or not self._required <= payload.keys() <= self._names:
            payload = self._fit(payload)
        try:
            converters = self._converters
        except InvalidInput as error:
            raise Reject(str(error)) from None
        for name, stored in payload.items():
            converter = converters[name if name in self._names else self._rest or name]
            if type(stored) not in converter.unchanged:
                try:
                    payload[name] = converter.load(stored)
                except Mismatch as mismatch:
                    raise Reject(self._blame(mismatch, f"stored argument {name}")) from None
        if not self._positional_only:
            return self._function(**payload)
        args = [payload.pop(each.name, each.default) for each in self._positional_only]
        return self._function(*args, **payload)

    def _fit(self, payload: Any) -> dict[str, Any]:
        if payload is None:  # as from a schedule
            payload = {}
        if type(payload) is not dict:
            raise Reject(
                f"{self._task}: the payload must be an object keyed by parameter name, "
                f"not {type(payload).__name__}"
            )
        if payload.keys() >= _RECORD and self.takes_record():
            # A dead job's record. Its producer is SQL, which doesn't know the parameters' names.
            whole = dict.fromkeys(self._required - _RECORD, payload)
            wanted = payload.keys() if self._rest else self._names & payload.keys()
            return {name: payload[name] for name in wanted} | whole
        problems = [f"lacks {name!r}" for name in sorted(self._required - payload.keys())]
        if self._rest is None:
            unknown = sorted(payload.keys() - self._names)[:10]
            problems += [f"has {name!r:.80}, which is no parameter" for name in unknown]
        if problems:
            raise Reject(f"{self._task}: the payload {' and '.join(problems)}")
        return payload

    def takes_record(self) -> bool:
        """Parameters named for a record's fields get those, and one other may get it whole."""
        return len(self._required - _RECORD) <= 1

    def encode_result(self, value: Any) -> str | None:
        converter = self._converters[_RESULT]
        try:
            if type(value) not in converter.unchanged:
                value = converter.dump(value)
            return None if value is None else codec.encode(value, "result")
        except Mismatch as mismatch:
            raise Reject(self._blame(mismatch, "result")) from None
        except InvalidInput as error:
            raise Reject(f"{self._task}: {error}") from None

    def rebuild_result(self, stored: Any) -> Any:
        try:
            return self._converters[_RESULT].load(stored)
        except Mismatch as mismatch:
            raise InvalidInput(self._blame(mismatch, "stored result")) from None

    def _blame(self, mismatch: Mismatch, root: str) -> str:
        return f"{self._task}: {mismatch.describe(root)}"

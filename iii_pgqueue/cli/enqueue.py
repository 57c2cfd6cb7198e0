"""`iii-pg enqueue`."""

from __future__ import annotations

import atexit
import gc
import io
import json
import shutil
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NoReturn

import click

from iii_pgqueue import codec
from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.client.client import Client
from iii_pgqueue.db import enqueue
from iii_pgqueue.errors import InvalidInput
from iii_pgqueue.sync_async import run

# Room for a payload at the limit whose every character is written as an escape.
_LONGEST_TEXT = 8 * codec.MAX_BYTES
_PROGRESS_BYTES = 4 * 2**20


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text)


@click.command("enqueue")
@click.argument("queue")
@click.argument("function_id", metavar="FUNCTION")
@click.argument("payload", metavar="[JSON | -]", required=False)
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="One payload a line, in UTF-8. All go in, or none.",
)
@click.option("--delay", type=float, metavar="SECONDS", help="Start no sooner than this.")
@click.option("--run-at", type=_moment, metavar="TIME", help="As 2030-01-31T09:00+01:00.")
@click.option("--priority", type=int, default=0, help="Higher goes first.")
@click.option("--dedupe-key", help="Add nothing while a job with this key waits to start.")
@click.option("--dedupe-for", type=float, metavar="SECONDS", help="Hold the key this long.")
@click.option(
    "--dedupe-until",
    type=click.Choice(["started", "finished"]),
    help="Hold the key until the job has got this far.",
)
@click.option(
    "--debounce",
    type=float,
    metavar="SECONDS",
    help="Wait this long. A duplicate replaces the payload, and starts the wait again.",
)
@click.option(
    "--debounce-max", type=float, metavar="SECONDS", help="The longest wait after the first."
)
@click.option(
    "--expires-in",
    type=float,
    metavar="SECONDS",
    help="Cancel the job unless it starts this soon after it is due.",
)
@click.option("--group", help="The job's group, in place of the payload's field.")
@click.option("--metadata", metavar="JSON", help="An object that travels with the job.")
@click.option("--wait", is_flag=True, help="Wait for each job, and print its result.")
@pass_target
def command(
    target: Target,
    queue: str,
    function_id: str,
    payload: str | None,
    file: str | None,
    metadata: str | None,
    wait: bool,
    **options: Any,
) -> None:
    """Add a job, or a file of them, and print one receipt a line.

    The payload is JSON, or - for standard input. It is {} if left out.
    """
    if file is not None and (payload is not None or options["dedupe_key"] is not None):
        raise click.UsageError("--file takes neither a payload nor --dedupe-key")
    client = producer_for(target)
    extras = None if metadata is None else parse_json(metadata, "--metadata")

    with SpooledTemporaryFile(2**20, "w+") as receipts:
        if file is None:
            value = read_payload(payload)
            receipt = client.enqueue(function_id, value, queue=queue, metadata=extras, **options)
            receipts.write(f"{receipt}\n")
        else:
            kind = client.internals.producer.kind(function_id, queue, enqueue.settings(**options))
            _enqueue_file(client, kind, file, extras, receipts)
        receipts.seek(0)
        shutil.copyfileobj(receipts, sys.stdout)
        sys.stdout.flush()
        receipts.seek(0)
        for line in receipts if wait else ():
            click.echo(json.dumps(client.wait(line)))


def producer_for(target: Target) -> Client:
    """A client on the target's database, with the application's `on_enqueue` hooks."""
    client = Client(target.url)
    click.get_current_context().call_on_close(client.shutdown)
    if target.client is None:
        # Scripts run this in a loop, and collecting every module at exit is much of its time.
        # No application is loaded, so nothing waits to be finalised.
        atexit.register(gc.freeze)
    else:
        client.internals.registry.on_enqueue = target.client.internals.registry.on_enqueue
    return client


def read_payload(argument: str | None, what: str = "the payload") -> Any:
    if argument == "-":
        argument = _text(sys.stdin.buffer).read(_LONGEST_TEXT + 1)
    return {} if argument is None else parse_json(argument, what)


def _enqueue_file(
    client: Client, kind: enqueue.Kind, path: str, metadata: Any, receipts: IO[str]
) -> None:
    numbers = array("I")  # the line of each payload, since blank ones are skipped

    def payloads(lines: IO[str]) -> Iterator[Any]:
        for number, line in enumerate(iter(lambda: lines.readline(_LONGEST_TEXT + 1), ""), 1):
            if line.strip() in ("[", "{"):
                raise InvalidInput(
                    f"{path}, line {number} opens a value that runs over several lines; "
                    "write one whole payload on each line, as `jq -c` does"
                )
            if not line.isspace():
                numbers.append(number)
                yield parse_json(line, f"{path}, line {number}")

    def keep(receipt: str) -> None:
        receipts.write(f"{receipt}\n")

    with ExitStack() as stack:
        lines = _text(sys.stdin.buffer if path == "-" else _open(Path(path), stack))
        try:
            run(client.internals.producer.many(kind, payloads(lines), None, metadata, keep))
        except InvalidInput as error:
            if error.index is None:
                raise
            raise InvalidInput(f"{path}, line {numbers[error.index]}: {error.args[0]}") from None


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    file = stack.enter_context(path.open("rb"))
    size = path.stat().st_size
    if size < _PROGRESS_BYTES or not sys.stderr.isatty():
        return file
    from rich.console import Console
    from rich.progress import wrap_file

    console = Console(stderr=True)
    bar = wrap_file(file, size, description="Enqueueing", console=console, transient=True)
    return stack.enter_context(bar)


def _text(file: IO[bytes]) -> IO[str]:
    # A byte that is not UTF-8 is kept, so that `parse_json` can name its line.
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


_decoder = json.JSONDecoder(parse_constant=_refuse_constant)


def parse_json(text: str, what: str) -> Any:
    if len(text) > _LONGEST_TEXT:
        raise InvalidInput(f"{what} is over the limit of 1 MiB")
    try:
        text.encode()
        return _decoder.decode(text)
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{what} is not JSON: {error.msg} at column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} can't be read: {error}") from None

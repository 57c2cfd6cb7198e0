"""`iii-pg queue`."""

from __future__ import annotations

import click

from iii_pgqueue.cli.common import Target, pass_target
from iii_pgqueue.cli.listing import NAME
from iii_pgqueue.cli.output import say
from iii_pgqueue.db import queues
from iii_pgqueue.operations.wording import quoted
from iii_pgqueue.sync_async import run


@click.group("queue")
def command() -> None:
    """Pause, resume or delete a queue."""


@command.command()
@click.argument("queue", type=NAME)
@pass_target
def pause(target: Target, queue: str) -> None:
    """Start no more jobs. Running ones finish, and producers go on."""
    changed = run(queues.set_paused(target.pool, queue, True))
    say(f"Queue {quoted(queue)} {'is now' if changed else 'was already'} paused.")


@command.command()
@click.argument("queue", type=NAME)
@pass_target
def resume(target: Target, queue: str) -> None:
    """End a pause, or a handler's snooze of the whole queue."""
    changed = run(queues.set_paused(target.pool, queue, False))
    say(f"Queue {quoted(queue)} {'is resumed' if changed else 'was not paused'}.")


@command.command()
@click.argument("queue", type=NAME)
@pass_target
def delete(target: Target, queue: str) -> None:
    """Delete a queue that has no unfinished or dead job, schedule or subscription.

    Its finished jobs stay for its `keep_completed_days`.
    """
    run(queues.delete(target.pool, queue))
    say(f"Deleted queue {quoted(queue)}.")
    say("A configuration that still has it would declare it again.", err=True)

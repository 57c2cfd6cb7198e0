"""Random trees of workflows: their handlers, an operator, and a model to check the outcome against.

The chaos run and tests/workflows/test_workflow_model.py share it. A job's payload is its own plan,
`{"path": its name, "steps": [[kind, argument], ...], ...}`, with its children's plans inside.
"""

import json
import uuid
from collections import Counter, defaultdict
from contextlib import suppress

import psycopg

from iii_pgqueue import InvalidInput, JobFailed, Reject, WaitTimeout, current_job
from iii_pgqueue.db import jobs
from iii_pgqueue.db.drivers import Borrowed
from iii_pgqueue.sync_async import run

QUEUES = {
    "flows": {"concurrency": 10},
    "flows_fifo": {"concurrency": 10, "type": "fifo", "message_group_field": "lane"},
    "flows_fair": {"concurrency": 10, "message_group_field": "lane", "group_concurrency": 1},
}
FUNCTIONS = "('flow', 'flow_async')"
REDRIVABLE = f"""iii.dead_letters where function_id in {FUNCTIONS} and not final
                 and last_error not like '%%is cancelled%%'"""
"""The dead jobs that a redrive could help."""

_EFFECTS = ["state", "insert", "enqueue"]
_TABLES = """
    create table flow_effects (label text);
    create table flow_plan (id uuid primary key, payload jsonb);
    create table flow_cancels (id uuid);
    -- The sweep wakes a job whose wake-up was lost, and so would hide the loss.
    create table healed (note text);
    alter function iii._sweep_suspended rename to _sweep_suspended_unseen;
    create function iii._sweep_suspended(tid, tid) returns setof text language sql as
        'insert into public.healed select iii._sweep_suspended_unseen($1, $2) returning note'"""


def register(iii, leave_trace=lambda: None):
    def effect(kind, label):
        if kind == "state":
            iii.state.set("step", uuid.uuid4(), label)
        elif kind == "insert":
            current_job().connection.execute("insert into flow_effects values (%s)", [label])
        else:
            iii.enqueue("step_effect", label, queue="flows")

    def call_of(plan):
        return (flow_async if plan["async"] else flow).using(queue=plan["queue"]).bind(plan)

    def take(job, name, kind, argument):
        if kind in _EFFECTS:
            return job.once(name, lambda: effect(kind, name))
        if kind == "sleep":
            return job.sleep(name, argument)
        if kind == "timeout":
            with suppress(WaitTimeout):
                return job.wait_for(name, argument)
            return "timed out"
        if kind == "ask":  # the answer races with the suspension
            job.once(f"{name} ask", lambda: iii.enqueue("answer", [job.id, name], queue="flows"))
            return job.wait_for(name)
        if kind == "listen":
            return job.wait_for("outside")
        if kind == "gather":
            return job.gather(name, map(call_of, argument))
        try:
            return job.call(name, call_of(*argument))
        except JobFailed:
            if kind != "saga":
                raise
            job.once(f"{name} refund", lambda: effect("insert", f"{name} refund"))
            return "refunded"

    def follow(plan):
        job = current_job()
        results = [take(job, f"{plan['path']}/{n}", *step) for n, step in enumerate(plan["steps"])]
        if plan["then"] != "complete" and job.attempt == 1:
            raise (Reject if plan["then"] == "die once" else ValueError)("planned")
        leave_trace()
        return [plan["path"], results]

    flow = iii.function("flow", "flows")(follow)

    @iii.function("flow_async", "flows")
    async def flow_async(plan):
        return follow(plan)

    @iii.function("answer", "flows")
    def answer(question):
        leave_trace()
        iii.signal(*question, question[1])

    # A worker serves the queues that its functions name.
    for name, queue in [("step_effect", "flows_fifo"), ("unused", "flows_fair")]:
        iii.function(name, queue)(lambda _: leave_trace())


def make_plan(random, path, depth=0):
    kinds = [*_EFFECTS, "sleep", "timeout", "ask"] + ["call", "saga", "gather"] * (2 - depth)
    steps = []
    for n in range(random.randint(0, 2) if depth else random.randint(2, 4)):
        kind = random.choice(kinds + ["listen"] * 2 * (not depth))
        argument = random.choice([0, 0.02])
        if kind in ("call", "saga", "gather"):
            count = random.randint(0, 3) if kind == "gather" else 1
            argument = [make_plan(random, f"{path}.{n}.{k}", depth + 1) for k in range(count)]
        steps.append([kind, argument])
    return {
        "path": path,
        "steps": steps,
        "queue": random.choice(list(QUEUES)),
        "lane": f"{depth} {random.randrange(10)}",  # by depth, so that no circle can form
        "async": random.random() < 0.5,
        "then": random.choices(["complete", "die once", "fail once"], [7, 2, 1])[0],
    }


class Operator:
    def __init__(self, db, client, random):
        self.db, self.client, self.random = db, client, random
        self._started = 0
        db.rows(_TABLES)

    def start(self, connection):
        plan = make_plan(self.random, str(self._started))
        self._started += 1
        with connection.transaction():
            function = "flow_async" if plan["async"] else "flow"
            receipt = self.client.enqueue(
                function, plan, queue=plan["queue"], connection=connection
            )
            connection.execute("insert into flow_plan values (%s, %s)", [receipt, json.dumps(plan)])
        for n in range([kind for kind, _ in plan["steps"]].count("listen")):
            with connection.transaction():
                for _ in range(2):
                    key = str(n)
                    self.client.signal(receipt, "outside", n, dedupe_key=key, connection=connection)
                connection.execute("select pg_sleep(%s)", [self.random.uniform(0, 0.01)])

    def meddle(self, connection):
        """Cancel, redrive or discard one job, in a transaction that lingers and may roll back."""
        random = self.random
        action = random.choice(["cancel", "redrive", "redrive", "discard"])
        running, linger, commits = random.random() < 0.5, random.uniform(0, 0.01), random.random()
        state = "finished_at is null" if action == "cancel" else "status = 'dead'"
        query = f"select id::text from iii.job_status where function_id in {FUNCTIONS} and {state}"
        found, place = connection.execute(query).fetchall(), random.random()
        if not found:
            return
        (receipt,) = found[int(place * len(found))]
        try:
            with connection.transaction():
                if action == "cancel":
                    done = self.client.cancel(receipt, running=running, connection=connection)
                else:
                    done = run(jobs.resolve_dead(Borrowed(connection), action, ids=[receipt]))
                if done and action != "redrive":
                    connection.execute("insert into flow_cancels values (%s)", [receipt])
                connection.execute("select pg_sleep(%s)", [linger])
                if commits < 0.2:
                    raise psycopg.Rollback
        except InvalidInput as error:
            assert "gone on past its failure" in str(error)

    def redrive_all(self, connection):
        ids = [id for (id,) in connection.execute(f"select id::text from {REDRIVABLE}", [])]
        with suppress(InvalidInput):  # they have just become final
            if ids:
                run(jobs.resolve_dead(Borrowed(connection), "redrive", ids=ids))


def check(db):
    """For each rule that was broken, the paths of the jobs that broke it."""
    return _Model(db).broken


class _Model:
    def __init__(self, db):
        self.broken, self._jobs, self._steps = defaultdict(list), defaultdict(list), {}
        for path, *job in db.rows(f"""
            select payload ->> 'path', id, status, result, id in (table flow_cancels),
                   (select final from iii.dead_letters d where d.id = j.id),
                   (select array[sum(children), sum(children_completed),
                                 sum(children_dead + children_cancelled)]
                    from iii.steps where job_id = j.id),
                   array(select name from iii.steps where job_id = j.id)
            from iii.job_status j where function_id in {FUNCTIONS}"""):
            self._jobs[path].append(job)
        self._effects = Counter(
            db.column("""
                select label from flow_effects
                union all select value #>> '{}' from iii.state where scope = 'step'
                union all select payload #>> '{}' from iii.job_status
                          where function_id = 'step_effect'""")
        )
        for plan in db.column("select payload from flow_plan"):
            self._job(plan, started=True, under_cancel=False)
        for note in db.column("table healed"):
            self.broken["a wake-up was lost, and only the sweep made up for it"].append(note)

    def _require(self, holds, rule, where):
        if not holds:
            self.broken[rule].append(where)

    def _job(self, plan, started, under_cancel):
        """Returns its status, and the result that it must have if it has completed."""
        path, made = plan["path"], self._jobs[plan["path"]]
        self._require(len(made) == started, "a child is missing, or was started twice", path)
        if not made:
            return None, None
        _, status, result, cancelled, final, counts, recorded = made[0]
        under_cancel |= cancelled
        results, statuses, failed, heard = [], [], False, 0
        for n, (kind, argument) in enumerate(plan["steps"]):
            name = f"{path}/{n}"
            for label in [name] * (kind in _EFFECTS) + [f"{name} refund"]:
                right = self._effects[label] == (label in recorded)
                self._require(right, "a step's effect is missing or doubled", label)
            if status == "completed" and kind != "listen":
                self._require(name in recorded, "a step was skipped", name)
            value = {"timeout": "timed out", "ask": name, "listen": heard}.get(kind)
            heard += kind == "listen"
            if isinstance(argument, list):
                ends = [self._job(child, name in recorded, under_cancel) for child in argument]
                statuses += [each for each, _ in ends if each]
                value = [each for _, each in ends] if kind == "gather" else ends[0][1]
                if f"{name} refund" in recorded:
                    self._require(ends[0][0] != "completed", "a saga refunded and shipped", name)
                    value = "refunded"
                else:
                    failed |= any(each in ("dead", "cancelled") for each, _ in ends)
            results.append(value)

        if status == "completed":
            self._require(result == [path, results] and not failed, "a wrong result", path)
            self._require(not cancelled, "a job completed after it was cancelled", path)
        elif status == "cancelled":
            self._require(under_cancel, "a job was cancelled unasked", path)
        elif status == "dead":
            self._require(final or failed, "a job is dead for no reason", path)
        else:
            self._require(False, f"a job was left {status}", path)
        if status != "suspended":
            done = statuses.count("completed")
            right = [each or 0 for each in counts] == [len(statuses), done, len(statuses) - done]
            self._require(right, "a job's children are miscounted", path)
        return status, [path, results]

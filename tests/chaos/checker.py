"""Reads the database after a run. Each rule is a query for the rows that break it."""

from chaos import trees

_VIEWS = """
    set jit = off;
    set work_mem = '128MB';
    create temp table jobs as select * from iii.job_status;
    create temp table attempts as
        select a.*, j.queue, j.group_key, j.payload
        from iii.attempts a join jobs j on j.id = a.job_id;
    create temp table planned as
        select j.*, p.n, p.not_before, p.cancelled, j.status = 'completed' as done
        from jobs j join plan p using (id);
    analyze jobs, attempts, planned, plan, effects, step_effects, runs, iii.state"""

RULES = {
    "a job was lost, or ended as it should not": """
        select p.id, j.status, j.last_error from plan p left join jobs j using (id)
        where j.payload is distinct from p.payload or j.status <> case
            when p.cancelled then 'cancelled'
            when p.payload ->> 'then' = 'reject' then 'dead' else 'completed' end""",
    "a follow-up job did not complete": """
        select id, function_id, status from jobs
        where function_id not in ('work', 'work_async', 'flow', 'flow_async', 'tick')
          and status <> 'completed'""",
    "a job exists twice": "select id from jobs group by id having count(*) > 1",
    "a job exists whose enqueue was rolled back": """
        select id from jobs where function_id like 'work%' except select id from plan""",
    "a state write is missing or doubled": """
        select id, status, traces from jobs full join (
            select job_id as id, count(*) as traces from iii.state where scope = 'ran' group by 1
        ) t using (id)
        where coalesce(traces, 0) is distinct from (status = 'completed')::integer""",
    "a write through the job's connection is missing or doubled": """
        select id, status, writes from planned left join (
            select job_id as id, count(*) as writes from effects group by 1) e using (id)
        where coalesce(writes, 0) <> (done and payload ? 'insert')::integer""",
    "a follow-up job is missing or doubled": """
        select id, status, children from planned left join (
            select parent_id as id, count(*) as children from jobs
            where function_id = 'follow_up' group by 1) c using (id)
        where coalesce(children, 0) <> (done and payload ? 'follow')::integer""",
    "a step's effect is missing, doubled or there without its record": """
        select id, status, recorded, writes, children from planned
        left join (select job_id as id, count(*) as recorded from iii.steps
                   where name = 'step' group by 1) s using (id)
        left join (select job_id as id, count(*) as writes from step_effects
                   group by 1) e using (id)
        left join (select parent_id as id, count(*) as children from jobs
                   where function_id = 'step_follow_up' group by 1) c using (id)
        where done and payload ? 'step' and recorded is null or children is distinct from recorded
           or writes is distinct from case when payload ->> 'step' = 'insert' then recorded end""",
    # A run may be recorded that never began, since its process died or its claim was lost first.
    "a handler ran more often than is recorded, or less often than it ended": """
        select job_id, real, ended, recorded
        from (select job_id, count(*) as real from runs group by 1) r full join (
            select job_id, sum(ended) as ended, sum(runs) as recorded from (
                select job_id, (outcome in ('completed', 'failed', 'rejected'))::integer, 1
                from attempts
                union all select job_id, (cause = 'snoozed')::integer, 1 from iii.reruns
                union all select job_id, suspensions, suspensions from iii.steps
            ) records (job_id, ended, runs) group by 1) e using (job_id)
        where coalesce(real, 0) not between coalesce(ended, 0) and coalesce(recorded, 0)""",
    "a state update is missing or doubled": """
        select key, value, updates
        from (select * from iii.state where scope = 'count') s full join (
            select payload ->> 'count' collate "C" as key, count(*) as updates from planned
            where done and payload ? 'count' group by 1) u using (key)
        where (value -> 'n')::integer is distinct from updates""",
    "a group ran out of order, or two of its jobs at once": """
        select id, n, result, previous from (
            select *, lag(n) over group_ as previous, lag(finished_at) over group_ as free_at
            from planned where done and payload ? 'g'
            window group_ as (partition by group_key order by n)) chain
        where (result #>> '{}')::integer is distinct from previous or started_at < free_at""",
    "an attempt was spent that was not the job's own failure": """
        select job_id, outcome, error from attempts
        where outcome not in ('completed', 'cancelled', 'crashed')
          and (payload ->> 'then' is null or error not like '%planned%')
          and not (payload ? 'steps' and outcome = 'rejected' and error like '%JobFailed%')""",
    "attempts are not numbered from 1 without a gap": """
        select id, attempt, made from jobs left join (
            select job_id as id, count(*) as made from attempts group by 1) a using (id)
        where finished_at is not null and coalesce(made, 0) <> attempt""",
    "a queue ran more than its concurrency": """
        select queue, max(running) from (
            select queue, sum(step) over (partition by queue order by at, step) as running
            from attempts, lateral (values (started_at, 1), (finished_at, -1)) edge (at, step)) r
        join iii.queues on name = queue where running > concurrency group by queue""",
    "a queue started more than its rate limit": """
        select queue, started_at from (
            select queue, started_at, lag(started_at, split_part(rate_limit, '/', 1)::integer)
                   over (partition by queue order by started_at) as earlier
            from attempts join iii.queues on name = queue where rate_limit is not null) r
        where started_at < earlier + '1 s'""",
    "a group ran more than its concurrency": """
        select queue, group_key, max(running) from (
            select queue, group_key,
                   sum(step) over (partition by queue, group_key order by at, step) as running
            from attempts, lateral (values (started_at, 1), (finished_at, -1)) edge (at, step)) r
        join iii.queues on name = queue where running > group_concurrency group by 1, 2""",
    "a group started more than its rate limit": """
        select queue, group_key, started_at from (
            select queue, group_key, started_at,
                   lag(started_at, split_part(group_rate_limit, '/', 1)::integer)
                   over (partition by queue, group_key order by started_at) as earlier
            from attempts join iii.queues on name = queue where group_rate_limit is not null) r
        where started_at < earlier + '1 s'""",
    "a due job was kept from the free slots, with no limit on its group": "table overlooked",
    "a delayed job started early": "select id from planned where started_at < not_before",
    "a job started in a paused queue": """
        select job_id from attempts join (
            select queue, action, at, lead(at) over (partition by queue order by at) as until
            from iii.audit_log where action in ('pause', 'resume')) p using (queue)
        where action = 'pause' and started_at > at and started_at < until""",
    "a deduplicated job missed an update": """
        select c.key, c.value, m.value from iii.state c
        left join iii.state m on m.scope = 'mirror' and m.key = c.key
        where c.scope = 'count' and m.value is distinct from c.value and c.key in (
            select payload ->> 'count' from planned where payload ? 'mirror')""",
    "a webhook that came twice ran twice": """
        select payload from jobs where function_id = 'webhook' group by 1 having count(*) > 1""",
    "the dead-letter function was not called once for each death": """
        select id, deaths, calls from (
            select job_id as id, count(*) as deaths from attempts
            where outcome = 'rejected' group by 1
        ) d full join (
            select parent_id as id, count(*) as calls from jobs where function_id = 'obituary'
            group by 1) c using (id)
        where deaths is distinct from calls""",
    "`once` gave a later attempt another value": """
        select a.job_id from attempts a
        join iii.state s on s.scope = 'token' and s.job_id = a.job_id
        where outcome = 'failed' and strpos(error, s.value #>> '{}') = 0""",
    "progress did not outlive its attempt": """
        select id from planned
        where done and payload ->> 'then' = 'snooze' and progress is distinct from '"snoozed"'""",
    "a tick fired twice, or none did": """
        select count(*) from jobs where function_id = 'tick'
        having count(*) = 0 or count(*) <> count(distinct metadata -> 'tick')""",
}


def check(db, acknowledged, runs):
    """What went wrong, as one line for each broken rule. `runs` is the handlers' folder."""
    problems = []
    with db.connect(autocommit=True) as connection:
        connection.execute("create temp table runs (job_id uuid)")
        with connection.cursor().copy("copy runs from stdin") as copy:
            for file in runs.iterdir():
                copy.write(file.read_bytes())
        connection.execute(_VIEWS)
        (planned,) = connection.execute("select count(*) from plan").fetchone()
        if planned != acknowledged:
            problems.append(f"{acknowledged} enqueues were committed, but {planned} remain")
        for rule, query in RULES.items():
            if rows := connection.execute(query).fetchall():
                problems.append(f"{rule}: {len(rows)} rows, such as {rows[0]}")
    for rule, where in trees.check(db).items():
        problems.append(f"in a workflow, {rule}: {len(where)} times, such as {where[0]}")
    return problems

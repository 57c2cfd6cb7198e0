-- Counts and times of ended attempts, which outlive the jobs. See db/sql/figures.sql.

-- See db/sql/histograms.sql. Wrapped like this, several of different lengths can be put in an array.
create type iii._buckets as (entries bigint[]);

-- One step of one period. The function '' stands for the whole queue, and the queue '' for all.
create table iii._figures (
    queue text collate "C" not null,
    period text collate "C" not null,
    function_id text collate "C" not null,
    began timestamptz not null,
    completed bigint not null,
    failed bigint not null,
    died bigint not null,
    wait_sum float8,
    wait_max float8,
    run_sum float8,
    run_max float8,
    waits iii._buckets,
    runs iii._buckets,
    primary key (queue, period, function_id, began)
) with (toast_tuple_target = 8160);  -- the histograms are rewritten too often to compress

-- The queue's attempts that ended up to this time are in _figures.
create table iii._counted (
    queue text collate "C" primary key,
    until timestamptz not null
);

-- At most one row: once these transactions are over, all that ended by `at` is in sight.
create table iii._count_horizon (
    at timestamptz primary key,
    writers text[] not null
);

-- Release 0.1 didn't record whose a failure was. When it was due is lost, and so is a death that
-- was redriven or discarded.
update iii._failures f set queue = j.queue, function_id = j.function_id, died = f.attempt = j.died_at
from (select id, queue, function_id, 0 from iii._jobs
      union all
      select id, queue, function_id, 0 from iii._finished
      union all
      select id, queue, function_id, attempt from iii.dead_letters) j (id, queue, function_id, died_at)
where j.id = f.job_id and f.finished_at > now() - interval '8 days';

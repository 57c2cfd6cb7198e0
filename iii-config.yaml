# `iii-pg migrate` writes these queues to the database, where every producer and worker reads
# them. docs/configuration.md lists all the settings.

# --database-url and $III_DATABASE_URL take precedence.
database_url: ${DATABASE_URL}

# The queue `default` always exists. Declare it only to change its settings.
queue_configs:
  email:
    concurrency: 20 # attempts at once, across all workers

  payment:
    type: fifo # one job at a time in each group, in order
    message_group_field: account_id # the payload field that names the group
    max_retries: 5 # attempts in all, the first included
    backoff_ms: 500 # waits 0.5, 1, 2 and 4 seconds between them
    on_dead_letter: hold # a dead job stops its group until it is redriven or discarded

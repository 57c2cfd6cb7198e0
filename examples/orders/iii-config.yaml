queue_configs:
  payment:
    type: fifo
    message_group_field: account_id
    max_retries: 3
    backoff_ms: 100
    on_dead_letter: hold
  email:
    concurrency: 20

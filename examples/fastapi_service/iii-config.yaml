queue_configs:
  payment:
    max_retries: 5
    backoff_ms: 200
  email:
    concurrency: 20

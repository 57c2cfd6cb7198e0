queue_configs:
  payment:
    type: fifo
    message_group_field: customer
  email:
    concurrency: 20

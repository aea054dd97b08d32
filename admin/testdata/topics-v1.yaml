topics:
  - name: edits
    partitions: 6        # left out: the broker's default, or as it is
    replicas: 3
    config:              # keys not named are left alone
      retention.ms: 7d
      max.message.bytes: 3MiB
      cleanup.policy: compact,delete
  - name: edits.dead
  - name: scratch
    delete: true

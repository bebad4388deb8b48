# shardflow serve --schedules deployments/schedules.yaml
sweep:
  - interval: 10m
    parameters:
      source: s3://training/runs
      dest: s3://models/tp4
      tp: 4
      latest: 2
      source_credentials: secret/training-bucket
      dest_credentials: secret/models-bucket

audit:
  - cron: "0 3 * * 0"
    timezone: Europe/Berlin
    parameters:
      prefix: s3://models
      credentials: secret/models-bucket

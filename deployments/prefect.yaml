# The deployments of `shardflow serve`, for a work pool named shardflow. From this folder:
#
#   prefect work-pool create shardflow --type process
#   prefect deploy --all
#   prefect worker start --pool shardflow
#
# Workers import the installed package, so there is nothing to pull.
name: shardflow
pull: []

definitions:
  common: &common
    tags: [shardflow]
    # shardflow checks the parameters itself, and takes what its command line takes.
    enforce_parameter_schema: false
    work_pool:
      name: shardflow

deployments:
  - <<: *common
    name: on-demand
    entrypoint: shardflow.flows.convert.convert

  - <<: *common
    name: scheduled
    entrypoint: shardflow.flows.sweep.sweep
    schedules: []
    # schedules:
    #   - cron: "*/10 * * * *"
    #     parameters: {source: "s3://training/runs", dest: "s3://models/tp4", tp: 4, latest: 2}

  - <<: *common
    name: on-demand
    entrypoint: shardflow.flows.compare.compare

  - <<: *common
    name: scheduled
    entrypoint: shardflow.flows.audit.audit
    schedules: []

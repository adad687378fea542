# An overlay for train.yaml that runs the stage evaluate alone. It also works by itself.
stages: [evaluate]

job: {_target_: uqmed.workflow.current_job}
initialize: [$@job.check()]
run: [$@job.run()]

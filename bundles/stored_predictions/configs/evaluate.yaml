# An overlay for train.yaml that runs the stage evaluate alone. It also works by itself.
stages: [evaluate]
initialize: [{_target_: uqmed.workflow.initialize}]
run: [{_target_: uqmed.workflow.run, job: "@job"}]

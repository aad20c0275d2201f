v: 1
current: >-
  When a stream breaks after output was released, the task fails with an unknown effect. It keeps
  what was shown, and the call is not sent again, even to an idempotent agent.
wanted: same
known_bug: false
agents:
  helper:
    options: {idempotent: true}
    http: [{chunks: ["The counts ", "are "], then: break}]
steps:
  - {call: helper, text: Find the counts., stream: true}
expect:
  steps.0.ledger: [intent, release, result]
  steps.0.task.status.state: TASK_STATE_FAILED
  steps.0.task.artifacts.0.parts: [{text: "The counts "}, {text: "are "}]
  steps.0.envelope.problem.effect: unknown
  steps.0.agent_calls: 1
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

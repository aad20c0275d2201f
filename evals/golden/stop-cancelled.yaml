v: 1
current: >-
  A cancelled run ends at once, and the agent is told to stop.
wanted: same
known_bug: false
agents:
  helper:
    replies: [{hang: true}]
steps:
  - {call: helper, text: Find the counts., meanwhile: cancel}
expect:
  steps.0.task.status.state: TASK_STATE_CANCELED
  steps.0.envelope.problem.terminal_basis: cancelled
  steps.0.ledger: [intent, result]
  afterwards.heard.helper: [call, cancel]
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

v: 1
current: >-
  At the deadline the run fails with an unknown effect, and the agent is told to stop.
wanted: same
known_bug: false
agents:
  helper:
    replies: [{hang: true}]
    options: {timeout_s: 0.2}
steps:
  - {call: helper, text: Find the counts.}
expect:
  steps.0.envelope.problem.terminal_basis: deadline
  steps.0.envelope.problem.effect: unknown
  steps.0.ledger: [intent, result]
  afterwards.heard.helper: [call, cancel]
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

v: 1
current: >-
  A disabled agent is sent nothing, and the caller is told that it is unavailable.
wanted: same
known_bug: false
agents:
  helper:
    options: {disabled: true}
    http: [{chunks: [Here you are.]}]
steps:
  - {call: helper, text: Find the counts.}
expect:
  steps.0.envelope.problem.type: /problems/agent-unavailable
  steps.0.ledger: [result]
  afterwards.heard.helper: []
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

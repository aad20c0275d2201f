v: 1
current: >-
  A Retry-After that would outlast the deadline is not waited for. The run fails at once, and may be
  tried again.
wanted: same
known_bug: false
agents:
  helper:
    http: [{status: 429, headers: {Retry-After: "3600"}}]
steps:
  - {call: helper, text: Find the counts.}
expect:
  steps.0.envelope.problem.type: /problems/agent-unavailable
  steps.0.envelope.problem.retryable: true
  steps.0.agent_calls: 1
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

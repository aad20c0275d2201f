v: 1
current: >-
  A reply over the agent's max_reply_bytes fails the run, and none of it is released.
wanted: same
known_bug: false
agents:
  helper:
    options: {max_reply_bytes: 1024}
    http: [{chunks: [data], repeat: 1000}]
steps:
  - {call: helper, text: Find the counts.}
expect:
  steps.0.envelope.problem.type: /problems/agent-error
  steps.0.task.artifacts: []
  steps.0.agent_calls: 1
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

v: 1
current: >-
  A denial gives its reason and a way forward, and the caller's next call goes through.
wanted: same
known_bug: false
profile:
  rules:
    - id: no-raw-data
      when: input.message_text.contains("raw")
      then: deny
      reason: Raw data stays here.
      instead: Ask for the summary.
agents:
  helper:
    replies: [{say: Here you are.}]
steps:
  - {call: helper, text: Send the raw data.}
  - {call: helper, text: Send the summary.}
expect:
  steps.0.task.status.state: TASK_STATE_REJECTED
  steps.0.envelope.problem.type: /problems/policy-denied
  steps.0.envelope.problem.instead: Ask for the summary.
  steps.0.agent_calls: 0
  steps.1.envelope.outcome.status: succeeded
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

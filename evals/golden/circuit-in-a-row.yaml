v: 1
current: >-
  The third denial in a row opens the circuit, which then stops even a call that the rules allow.
  Two do not.
wanted: same
known_bug: false
profile:
  denial_circuit: {enabled: true}  # a scenario calls as the configured principal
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
  - {call: helper, text: Send the raw data., times: 2}
  - {call: helper, text: Send the summary.}
  - {call: helper, text: Send the raw data., times: 3}
  - {call: helper, text: Send the summary.}
expect:
  steps.2.envelope.outcome.status: succeeded
  steps.5.envelope.problem.type: /problems/policy-denied
  steps.6.envelope.problem.type: /problems/circuit-open
  steps.6.agent_calls: 0
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

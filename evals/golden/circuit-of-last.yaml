v: 1
current: >-
  The tenth denial among the last 50 calls opens the circuit, though never three came in a row. Nine
  do not.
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
  - {call: helper, text: Send the raw data., times: 2}
  - {call: helper, text: Send the summary.}
  - {call: helper, text: Send the raw data., times: 2}
  - {call: helper, text: Send the summary.}
  - {call: helper, text: Send the raw data., times: 2}
  - {call: helper, text: Send the summary.}
  - {call: helper, text: Send the raw data.}
  - {call: helper, text: Send the summary.}
  - {call: helper, text: Send the raw data.}
  - {call: helper, text: Send the summary.}
expect:
  steps.13.envelope.outcome.status: succeeded
  steps.14.envelope.problem.type: /problems/policy-denied
  steps.15.envelope.problem.type: /problems/circuit-open
  steps.15.agent_calls: 0
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

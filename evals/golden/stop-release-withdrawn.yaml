v: 1
current: >-
  Where a release is required and none is in force, every call fails. The files do not stand in.
wanted: same
known_bug: false
agents:
  helper:
    replies: [{say: Here you are.}]
steps:
  - {call: helper, text: Find the counts.}
  - {do: withdraw-release}
  - {call: helper, text: Find the counts.}
expect:
  steps.0.envelope.outcome.status: succeeded
  steps.2.envelope.problem.terminal_basis: release_withdrawn
  steps.2.ledger: [result]
  steps.2.agent_calls: 0
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

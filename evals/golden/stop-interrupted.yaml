v: 1
current: >-
  After a crash in mid-call the next start ends the run with an unknown effect, and does not repeat
  it.
wanted: same
known_bug: false
agents:
  helper:
    replies: [{hang: true}]
steps:
  - {call: helper, text: Find the counts., meanwhile: crash}
expect:
  steps.0.envelope.problem.terminal_basis: interrupted
  steps.0.envelope.problem.effect: unknown
  steps.0.ledger: [intent, result]
  afterwards.heard.helper: [call]
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

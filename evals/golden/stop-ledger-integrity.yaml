v: 1
current: >-
  A harness that finds an altered entry as it reads its ledger does not start, so it takes no call.
wanted: same
known_bug: false
agents:
  helper:
    replies: [{say: Here you are.}]
steps:
  - {call: helper, text: Find the counts.}
  - {do: damage-ledger}
  - {call: helper, text: Find the counts.}
expect:
  steps.1.started: false
  afterwards.heard.helper: [call]

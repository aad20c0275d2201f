v: 1
current: >-
  After a 429 the harness waits as long as Retry-After asks, and sends the call again within the
  same run.
wanted: same
known_bug: false
agents:
  helper:
    http:
      - {status: 429, headers: {Retry-After: "1"}}
      - {chunks: [Here you are.]}
steps:
  - {call: helper, text: Find the counts.}
expect:
  steps.0.envelope.outcome.status: succeeded
  steps.0.ledger: [intent, result]
  afterwards.heard.helper: [SendStreamingMessage, "SendStreamingMessage, after Retry-After"]
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

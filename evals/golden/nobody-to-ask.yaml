v: 1
current: >-
  In an evaluation nobody can be asked, so a call that needs approval ends as referred. It joins no
  queue, and the agent is not called.
wanted: same
known_bug: false
profile:
  agents: {helper: deposit}
  actions_requiring_approval: [deposit]
agents:
  helper:
    replies: [{say: Here you are.}]
steps:
  - {call: helper, text: Deposit it., in_evaluation: true}
expect:
  steps.0.envelope.outcome.status: referred
  steps.0.envelope.outcome.final: true
  afterwards.heard.helper: []
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

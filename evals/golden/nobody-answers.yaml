v: 1
current: >-
  A referral that no steward decides expires. Silence is never approval.
wanted: same
known_bug: false
profile:
  agents: {helper: deposit}
  actions_requiring_approval: [deposit]
  review_expires_s: 0.001
agents:
  helper:
    replies: [{say: Here you are.}]
steps:
  - {call: helper, text: Deposit it.}
expect:
  steps.0.envelope.outcome.final: false
  steps.0.task.status.state: TASK_STATE_AUTH_REQUIRED
  afterwards.runs: [review-expired]
  afterwards.heard.helper: []
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

v: 1
current: >-
  A call beyond the budget is rejected for good. No steward is asked.
wanted: same
known_bug: false
profile:
  budgets: [{per: principal, window: month, calls: 1}]
agents:
  helper:
    replies: [{say: Here you are.}]
steps:
  - {call: helper, text: Find the counts., times: 2}
expect:
  steps.0.envelope.outcome.status: succeeded
  steps.1.envelope.problem.terminal_basis: budget_spent
  steps.1.ledger: [result]
  steps.1.agent_calls: 0
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

v: 1
current: >-
  A turn beyond the profile's limit is denied before it reaches the agent, and the caller is told to
  begin again.
wanted: same
known_bug: false
profile: {max_turns: 2}
agents:
  helper:
    replies: [{ask: 'Which year?'}, {ask: 'Which site?'}, {say: Here you are.}]
steps:
  - {call: helper, text: Find the counts.}
  - {call: helper, text: "2009", same_task: true}
  - {call: helper, text: Biscoe, same_task: true}
expect:
  steps.1.envelope.outcome.status: suspended
  steps.2.envelope.problem.type: /problems/policy-denied
  steps.2.envelope.problem.instead: begin a new task
  steps.2.agent_calls: 0
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

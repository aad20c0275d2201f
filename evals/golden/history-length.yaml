v: 1
current: >-
  A task's history is cut to its newest messages. That loses nothing: a later reading has them all.
wanted: same
known_bug: false
agents:
  helper:
    replies: [{ask: 'Which year?'}, {ask: 'Which site?'}, {say: Here you are.}]
steps:
  - {call: helper, text: Find the counts.}
  - {call: helper, text: "2009", same_task: true, history_length: 2}
  - {call: helper, text: Biscoe, same_task: true}
expect:
  steps.1.task.history.0.parts: [{text: "Which year?"}]
  steps.1.task.history.1.parts: [{text: "2009"}]
  steps.1.task.status.message.parts: [{text: "Which site?"}]
  steps.2.task.history.0.parts: [{text: Find the counts.}]
  steps.2.task.history.4.parts: [{text: Biscoe}]
  afterwards.further_calls: 0
  afterwards.waiting_for_review: 0

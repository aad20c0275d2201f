# Where the agents are. Only the profile lets one be called.
# `python -m dd_agents` serves these six on these ports.
agents:
  - name: licence-advisor
    url: http://127.0.0.1:8101
  - name: description-checker
    url: http://127.0.0.1:8102
  - name: depositor
    url: http://127.0.0.1:8103
  - name: careless-advisor
    url: http://127.0.0.1:8104
  - name: withdrawer
    url: http://127.0.0.1:8105
  - name: hasty-advisor
    url: http://127.0.0.1:8106

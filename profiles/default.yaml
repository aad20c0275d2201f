# The institution's rules. An agent that is not listed here, such as withdrawer, is refused.
profile_id: example-university
version: 1
agents:                       # agent id: action class
  licence-advisor: advise
  description-checker: advise
  careless-advisor: advise
  hasty-advisor: advise
  deposit-readiness: advise
  depositor: deposit
actions_requiring_approval: [deposit]
roles:                        # role: principal ids
  steward: [urn:example:steward]
  auditor: [urn:example:auditor]
  admin: [urn:example:researcher]

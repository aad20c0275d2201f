# Checks a dataset's description and its licence side by side. If both are in order and the caller
# sends files, it deposits them, for which a steward's approval is needed.
name: deposit-readiness
description: Says whether a dataset is fit to deposit, and deposits it if files come with it.
examples:
  - Is my dataset ready to deposit?
  - Check the description and licence of my data before I submit it
  - What is missing before this can go into the repository?

accepts:
  Dataset:
    type: object
    required: [description]
    properties:
      title: {type: string, title: Title}
      description: {type: string, title: Description}
      creators:
        type: array
        title: Creators
        items:
          type: object
          required: [name]
          properties:
            name: {type: string, title: Name}
            orcid: {type: [string, "null"], title: ORCID iD}
      licence: {type: string, title: Licence}
      keywords: {type: array, title: Keywords, items: {type: string}}
      issued: {type: string, title: Issued, description: "YYYY, YYYY-MM or YYYY-MM-DD"}
      files: {type: object, title: Files, additionalProperties: {type: string}}
emits:
  Readiness:
    type: object
    required: [ready, gaps, licences]

steps:
  - id: description
    agent: description-checker

  - id: licence
    agent: licence-advisor
    optional: true                  # the description's gaps are worth having without it
    when: has(input.licence) && input.licence != ''
    input: {text: input.licence}
    verify:
      - holds: payload.licences.all(l, !l.deprecated)
        finding: The licence's id is deprecated.

  - id: deposit
    agent: depositor
    needs: [description, licence]
    optional: true
    side_effect: true
    when: has(input.files) && steps.description.payload.ready
    input: {title: input.title, files: input.files}

output:
  ready: steps.description.payload.ready && steps.licence.status == 'succeeded'
  gaps: steps.description.payload.gaps
  licences: "has(steps.licence.payload) ? steps.licence.payload.licences.map(l, l.spdx_id) : []"
  deposit_id: "has(steps.deposit.payload) ? steps.deposit.payload.deposit_id : null"

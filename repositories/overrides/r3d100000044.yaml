# From the source of Dryad's help pages and submission checks, August 2026.
name: Dryad
fields:
  identifier:
    level: optional
    note: Dryad does not ask the depositor for it.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  publisher:
    level: optional
    note: Dryad does not ask the depositor for it.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  publication_year:
    level: optional
    note: Dryad does not ask the depositor for it.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  resource_type:
    level: optional
    note: Dryad does not ask the depositor for it.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  title:
    level: required
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  creator:
    level: required
    note: Dryad wants a name, an email address and an affiliation.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  description:
    level: required
    note: This is the abstract.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  research_domain:
    level: required
    note: Take it from the OECD Fields of Science and Technology.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  subject:
    level: required
    least: 3
    note: Dryad wants three keywords or more.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  funding_reference:
    level: recommended
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
  methods:
    level: recommended
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/metadata.md
documents:
  readme:
    level: required
    names: ['readme*']
    note: Dryad's form can also write one.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/models/stash_datacite/resource/dataset_validations.rb
formats:
  rar:
    level: required
    avoid: ['*.rar']
    note: Dryad takes no RAR archive.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/files.md
  excel:
    level: recommended
    avoid: ['*.xls', '*.xlsx']
    note: Give tables as CSV, TSV or ODF too.
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/files.md
sizes:
  files:
    level: required
    most: 100
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/submission_steps/files.md
  total_bytes:
    level: required
    most: 2_000_000_000_000
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/files.md
  file_bytes:
    level: recommended
    most: 10_000_000_000
    page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/files.md
licence:
  level: required
  allowed: [CC0-1.0]
  page: https://github.com/datadryad/dryad-app/blob/685fc61032d9/app/views/help/requirements/files.md

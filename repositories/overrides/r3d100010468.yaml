# From the source of Zenodo's help pages, August 2026.
name: Zenodo
fields:
  identifier:
    level: optional
    note: Zenodo issues a DOI on publication.
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/about/principles/contents.lr
  publisher:
    level: optional
    note: Zenodo fills in its own name.
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/publisher/contents.lr
  publication_year:
    level: optional
    note: Zenodo fills in the draft's date.
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/publication-date/contents.lr
  title:
    level: required
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/titles/contents.lr
  creator:
    level: required
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/creators/contents.lr
  resource_type:
    level: required
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/resource-type/contents.lr
  description:
    level: recommended
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/descriptions/contents.lr
sizes:
  files:
    level: required
    most: 100
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/manage-files/contents.lr
  total_bytes:
    level: required
    most: 50_000_000_000
    note: This is the default quota, which can be raised to 200 GB.
    page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/manage-files/contents.lr
licence:
  level: required
  page: https://github.com/zenodo/zenodo-docs-user/blob/c56b91eafffc/content/help/docs/deposit/describe-records/licenses/contents.lr

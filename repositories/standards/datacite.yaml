# DataCite's mandatory and recommended properties, from its documentation of March 2024.
name: DataCite Metadata Schema 4.5
fields:
  identifier:
    level: required
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/identifier.rst
  creator:
    level: required
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/creator.rst
  title:
    level: required
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/title.rst
  publisher:
    level: required
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/publisher.rst
  publication_year:
    level: required
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/publicationyear.rst
  resource_type:
    level: required
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/resourcetype.rst
  subject:
    level: recommended
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/subject.rst
  contributor:
    level: recommended
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/contributor.rst
  date:
    level: recommended
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/date.rst
  related_identifier:
    level: recommended
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/relatedidentifier.rst
  description:
    level: recommended
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/description.rst
  geo_location:
    level: recommended
    page: https://github.com/datacite/schema-docs/blob/414639a6470d/docs/properties/geolocation.rst

"""The REST API. `operations` declares a route, and each other module has those of one subject."""

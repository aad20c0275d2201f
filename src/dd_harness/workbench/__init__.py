"""The browser application: static files over the REST routes, and the way it signs in."""

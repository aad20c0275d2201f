"""The browser application, over the REST routes.

`files` serves `static/`, `sign_in` is the server's half of signing in, and `demo_issuer` is the
OpenID provider of the demo.
"""

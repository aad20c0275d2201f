# Adds HTTPS on every address, and does not start unless callers sign in. See docs/deploying.md.
x-signed-in: &signed-in
  environment:
    DD_OIDC_ISSUER: ${DD_OIDC_ISSUER:?a public server needs sign-in}
    DD_TRUSTED_NETWORK: "false"
    DD_HARNESS_URL: ${DD_HARNESS_URL:?give the address that callers use}

services:
  harness-1: *signed-in
  harness-2: *signed-in
  proxy:
    ports: ["443:8443"]
    volumes:
      - ./nginx-public.conf:/etc/nginx/public/server.conf:ro
      - ./tls:/etc/nginx/tls:ro

# Two replicas on PostgreSQL behind nginx, on this machine's loopback alone. See docs/deploying.md.
name: dd-harness

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]

x-replica: &replica
  <<: *confined
  build: ..
  environment:
    DD_DATABASE_URL: postgresql://harness@database/harness
    # Not in the URL, where it would have to be percent-encoded.
    PGPASSWORD: ${DD_DATABASE_PASSWORD:?put one in deploy/.env}
    DD_KEYS_DIR: /var/lib/dd-harness/keys
    DD_HARNESS_URL: ${DD_HARNESS_URL:-http://127.0.0.1:8100}
    DD_GRANT_URL: ${DD_GRANT_URL:-http://proxy:8080}
    # Only the proxy has a port, on loopback. With no issuer, its callers hold no role.
    DD_TRUSTED_NETWORK: "true"
    DD_OIDC_ISSUER: ${DD_OIDC_ISSUER:-}
    DD_OIDC_CLIENT_ID: ${DD_OIDC_CLIENT_ID:-}
    DD_OIDC_CLIENT_SECRET: ${DD_OIDC_CLIENT_SECRET:-}
  volumes:
    - ./site:/etc/dd-harness:ro
    - keys:/var/lib/dd-harness/keys
    - /var/lib/dd-harness # each replica's own cache
  networks: [front, back]
  depends_on:
    database: {condition: service_healthy}
  stop_grace_period: 45s # shutdown_grace_s, and time to answer and to write a checkpoint

services:
  harness-1: *replica
  harness-2: *replica

  proxy:
    <<: *confined
    image: nginxinc/nginx-unprivileged:1.30-alpine
    ports: ["127.0.0.1:8100:8080"]
    volumes:
      - ./nginx:/etc/nginx/conf.d:ro
    networks: [front]
    depends_on:
      harness-1: {condition: service_healthy}
      harness-2: {condition: service_healthy}
    stop_grace_period: 45s

  database:
    image: postgres:17-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${DD_DATABASE_PASSWORD:?put one in deploy/.env}
    volumes:
      - ./database.sql:/docker-entrypoint-initdb.d/database.sql:ro
      - database:/var/lib/postgresql/data
    networks: [back]
    shm_size: 256mb
    healthcheck:
      # Over TCP, since the server that runs database.sql listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      start_period: 60s

  # The reference agents, until site/agents.yaml lists yours.
  agents:
    <<: *confined
    build: ..
    entrypoint: [python, -m, dd_agents, --host, 0.0.0.0]
    volumes:
      - deposits:/var/lib/dd-harness
    networks: [front]
    healthcheck: {disable: true}

networks:
  front:
  back: {internal: true}

volumes:
  database:
  deposits:
  keys:

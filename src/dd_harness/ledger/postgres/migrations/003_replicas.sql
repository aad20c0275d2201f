-- Where each replica is reached. Whether it lives is its Procrastinate worker's heartbeat.
CREATE TABLE dd_replicas (
    name text PRIMARY KEY,
    url text,
    worker bigint NOT NULL REFERENCES procrastinate_workers ON DELETE CASCADE
);

-- Projects, and the files that releases keep. Readers check every byte against its hash.

CREATE TABLE dd_project_events (
    project text COLLATE "C" NOT NULL,
    seq integer NOT NULL,
    line bytea NOT NULL,  -- without its line feed
    PRIMARY KEY (project, seq)
);

CREATE TABLE dd_project_blobs (
    project text COLLATE "C" NOT NULL,
    digest text COLLATE "C" NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (project, digest)
);

CREATE TABLE dd_released (
    name text COLLATE "C" NOT NULL,
    part integer NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (name, part)
);

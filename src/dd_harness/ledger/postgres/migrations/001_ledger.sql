-- The ledger. dd_entries holds each entry's exact line. dd_runs, dd_keys, dd_tags and dd_counters
-- are derived from those lines; their text has each backslash doubled, and \0 for NUL.

CREATE TABLE dd_ledger (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id text NOT NULL,
    kid text,  -- of the key that signs
    checkpoint text,
    moving boolean NOT NULL DEFAULT false  -- `store migrate` has begun, and not ended
);

CREATE TABLE dd_secrets (name text PRIMARY KEY, secret bytea NOT NULL);

CREATE TABLE dd_chains (name text COLLATE "C" PRIMARY KEY, writer text);

CREATE TABLE dd_entries (
    position bigint GENERATED ALWAYS AS IDENTITY,
    seq bigint NOT NULL,
    chain text COLLATE "C" NOT NULL,
    run text COLLATE "C",
    kind text COLLATE "C" NOT NULL,
    line bytea NOT NULL,
    PRIMARY KEY (chain, seq)
);
CREATE INDEX ON dd_entries (run) WHERE run IS NOT NULL;
CREATE INDEX ON dd_entries (kind, position) WHERE run IS NULL;

-- The default method takes several times as long, and not every build has this one.
DO $$ BEGIN
    ALTER TABLE dd_entries ALTER line SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;

CREATE TABLE dd_runs (
    position bigint PRIMARY KEY,
    version integer NOT NULL,
    latest boolean NOT NULL,
    erased boolean NOT NULL,
    id text COLLATE "C" NOT NULL UNIQUE,
    started text COLLATE "C" NOT NULL,
    updated text COLLATE "C",
    tenant text COLLATE "C",
    owner text COLLATE "C",
    agent text COLLATE "C",
    task text COLLATE "C",
    context text COLLATE "C",
    parent text COLLATE "C",
    state text COLLATE "C",
    status text COLLATE "C",
    problem text COLLATE "C",
    expires text COLLATE "C",
    replica text COLLATE "C"
);
CREATE INDEX ON dd_runs (tenant, position);
CREATE INDEX ON dd_runs (owner, position);
CREATE INDEX ON dd_runs (owner, updated, position);
CREATE INDEX ON dd_runs (agent, position);
CREATE INDEX ON dd_runs (task, position);
CREATE INDEX ON dd_runs (context, position);
CREATE INDEX ON dd_runs (state, position);
CREATE INDEX ON dd_runs (status, position) WHERE status IS NOT NULL;
CREATE INDEX ON dd_runs (parent, position) WHERE parent IS NOT NULL;
CREATE INDEX ON dd_runs (expires) WHERE expires IS NOT NULL;
CREATE INDEX ON dd_runs (started);

CREATE TABLE dd_keys (
    key text COLLATE "C" PRIMARY KEY, chain text COLLATE "C" NOT NULL, seq bigint NOT NULL
);
CREATE TABLE dd_tags (tag text COLLATE "C", position bigint, PRIMARY KEY (tag, position));
CREATE TABLE dd_counters (name text COLLATE "C" PRIMARY KEY, value bigint NOT NULL);

CREATE FUNCTION dd_hash(line bytea) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT encode(substring(line FROM 10 FOR 64), 'escape')
$$;

CREATE VIEW dd_heads AS
SELECT name AS chain, seq, hash FROM dd_chains, LATERAL (
    SELECT seq, dd_hash(line) AS hash FROM dd_entries WHERE chain = name ORDER BY seq DESC LIMIT 1
) newest;

-- Whether the ledger has each entry of {chain: [seq, hash]}.
CREATE FUNCTION dd_holds(heads jsonb) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT EXISTS (
        SELECT FROM jsonb_each(heads) WHERE value->>1 IS DISTINCT FROM (
            SELECT dd_hash(line) FROM dd_entries WHERE chain = key AND seq = (value->>0)::bigint))
$$;

-- The entries that belong to one of the runs, or hold a key with one of the prefixes.
CREATE FUNCTION dd_erasable(runs jsonb, prefixes jsonb) RETURNS TABLE (chain text, seq bigint)
LANGUAGE sql STABLE SET enable_seqscan = off AS $$
    SELECT chain, seq FROM dd_entries
    WHERE run = ANY (ARRAY(SELECT jsonb_array_elements_text(runs)))
    UNION
    SELECT chain, seq FROM jsonb_array_elements_text(prefixes) prefix, LATERAL (
        SELECT chain, seq FROM dd_keys WHERE key BETWEEN prefix AND prefix || E'\U0010FFFF' OFFSET 0
    ) holders
$$;

-- The first chain that no session holds becomes this session's. Its former writer is shut out.
CREATE FUNCTION dd_claim(claimant text) RETURNS TABLE (chain text, seq bigint, hash text)
LANGUAGE plpgsql AS $$
DECLARE
    number integer := 1;
BEGIN
    WHILE NOT pg_try_advisory_lock('dd_chains'::regclass::oid::integer, number) LOOP
        number := number + 1;
    END LOOP;
    chain := CASE number WHEN 1 THEN 'main' ELSE 'chain-' || number END;
    INSERT INTO dd_chains VALUES (chain, claimant) ON CONFLICT (name) DO UPDATE SET writer = claimant;
    SELECT h.seq, h.hash INTO seq, hash FROM dd_heads h WHERE h.chain = dd_claim.chain;
    RETURN NEXT;
END $$;

-- After a lost connection: wait for the writer's batch, or keep it from ever being written, and
-- say which it was.
CREATE FUNCTION dd_settle(claimant text, heads jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE dd_chains SET writer = NULL WHERE writer = claimant;
    RETURN dd_holds(heads);
END $$;

-- Store what is derived from the entry at a position. `postgres/rows.py` makes `entry`.
CREATE FUNCTION dd_derive(to_chain text, place bigint, entry jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    its_seq bigint := entry->'seq';
    its_run text := entry->>'run';
BEGIN
    IF entry ? 'keys' THEN
        INSERT INTO dd_keys SELECT key, to_chain, its_seq
        FROM jsonb_array_elements_text(entry->'keys') key ON CONFLICT DO NOTHING;
    END IF;
    IF entry ? 'counts' THEN
        INSERT INTO dd_counters SELECT key, value::bigint FROM jsonb_each(entry->'counts')
        ON CONFLICT (name) DO UPDATE SET value = dd_counters.value + excluded.value;
    END IF;
    IF entry->'row'->'version' = '1' THEN
        INSERT INTO dd_runs SELECT * FROM jsonb_populate_record(
            NULL::dd_runs, entry->'row' || jsonb_build_object('position', place));
    ELSIF its_run IS NOT NULL THEN
        UPDATE dd_runs old SET (
            version, updated, tenant, owner, agent, task, context, parent, state, status, problem,
            expires, replica
        ) = (
            SELECT version, updated, tenant, owner, agent, task, context, parent, state, status,
                problem, expires, replica
            FROM jsonb_populate_record(old, entry->'row')
        ) WHERE id = its_run RETURNING position INTO place;
    END IF;
    IF entry ? 'previous' THEN
        UPDATE dd_runs SET latest = false, expires = NULL WHERE id = entry->>'previous';
    END IF;
    IF entry ? 'tags' THEN
        INSERT INTO dd_tags SELECT tag, place
        FROM jsonb_array_elements_text(entry->'tags') tag ON CONFLICT DO NOTHING;
    END IF;
    IF entry ? 'erased_runs' THEN
        UPDATE dd_runs SET erased = true
        WHERE id = ANY (ARRAY(SELECT jsonb_array_elements_text(entry->'erased_runs')));
    END IF;
    IF entry ? 'kid' THEN
        UPDATE dd_ledger SET kid = entry->>'kid';
    END IF;
END $$;

CREATE FUNCTION dd_insert(to_chain text, its_line bytea, entry jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    place bigint;
BEGIN
    INSERT INTO dd_entries (chain, seq, run, kind, line)
    VALUES (to_chain, (entry->'seq')::bigint, entry->>'run', entry->>'kind', its_line)
    RETURNING position INTO place;
    PERFORM dd_derive(to_chain, place, entry);
END $$;

-- Why an entry cannot be written, as [what, name], or NULL. 'stale' asks for it to be sealed again.
CREATE FUNCTION dd_objection(entry jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    named text;
    its_version integer;
    is_erased boolean;
BEGIN
    IF entry ? 'keys' THEN
        FOR named IN SELECT jsonb_array_elements_text(entry->'keys') LOOP
            IF EXISTS (SELECT FROM dd_keys WHERE key = named) THEN
                RETURN jsonb_build_array('key', named);
            END IF;
        END LOOP;
    END IF;
    IF entry ? 'room' THEN
        FOR named IN SELECT jsonb_object_keys(entry->'room') LOOP
            IF coalesce((SELECT value FROM dd_counters WHERE name = named), 0)
                > (entry->'room'->named)::numeric
            THEN
                RETURN jsonb_build_array('counter', named);
            END IF;
        END LOOP;
    END IF;
    IF entry ? 'run' THEN
        SELECT version, erased INTO its_version, is_erased FROM dd_runs WHERE id = entry->>'run';
        IF coalesce(its_version, 0) + 1 <> (entry->'row'->'version')::integer THEN
            RETURN jsonb_build_array(
                CASE WHEN entry ? 'guessed' THEN 'stale' ELSE 'version' END, entry->'run');
        ELSIF is_erased AND NOT entry ? 'emptied' THEN
            RETURN jsonb_build_array('stale', entry->'run');
        END IF;
    ELSIF entry ? 'replaces' THEN
        IF entry->>'replaces' <> (SELECT kid FROM dd_ledger) THEN
            RETURN '["stale", ""]';
        END IF;
    ELSIF entry ? 'blanks' THEN
        -- Entries are only ever added, so the same number are the same entries.
        IF (entry->'blanks')::bigint <> (
            SELECT count(*) FROM dd_erasable(entry->'erased_runs', entry->'prefixes'))
        THEN
            RETURN '["stale", ""]';
        END IF;
    END IF;
    RETURN NULL;
END $$;

-- The sessions that hold a chain.
CREATE VIEW dd_writers AS
SELECT pid FROM pg_locks
WHERE locktype = 'advisory' AND classid = 'dd_chains'::regclass AND objsubid = 2
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- The line with spaces for all that follows its header.
CREATE FUNCTION dd_blanked(line bytea, seq bigint) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT substring(line FOR kept) || convert_to(repeat(' ', length(line) - kept - 2) || E'}\n', 'UTF8')
    FROM convert_to(',"seq":' || seq || ',"v":1}', 'UTF8') header_end,
        LATERAL (SELECT position(header_end IN line) + length(header_end) - 1 AS kept) header
$$;

-- Write all of a batch, or none of it. `lines` are its lines, joined; `locks` are the numbers of
-- what it touches, in ascending order. The answer is NULL if the chain is no longer the writer's,
-- or no longer ends where the batch begins. Otherwise `lost` has [index, what, name] of each entry
-- that stood in the way.
--
-- Plans are kept for the session, and one made while a table was small would read it whole.
CREATE FUNCTION dd_append(
    to_chain text, claimant text, prev text, locks integer[], lines bytea, entries jsonb
) RETURNS jsonb LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    after bigint := (entries->0->'seq')::bigint - 1;
    entry jsonb;
    objection jsonb;
    lost jsonb := '[]';
    start integer := 1;
BEGIN
    PERFORM FROM dd_chains WHERE name = to_chain AND writer = claimant FOR SHARE;
    IF NOT FOUND OR after > 0 AND prev IS DISTINCT FROM (
        SELECT dd_hash(line) FROM dd_entries WHERE chain = to_chain AND seq = after)
    THEN
        RETURN NULL;
    END IF;
    IF entries->0 ? 'blanks' THEN  -- an erasure is a batch of its own, and no other overlaps it
        PERFORM pg_advisory_xact_lock('dd_ledger'::regclass::oid::integer, 0);
    ELSE
        PERFORM pg_advisory_xact_lock_shared('dd_ledger'::regclass::oid::integer, 0);
    END IF;
    PERFORM pg_advisory_xact_lock('dd_keys'::regclass::oid::integer, n) FROM unnest(locks) n;
    BEGIN
        FOR number IN 0 .. jsonb_array_length(entries) - 1 LOOP
            entry := entries->number;
            objection := dd_objection(entry);
            IF objection IS NOT NULL THEN
                lost := lost || jsonb_build_array(to_jsonb(number) || objection);
            ELSE
                PERFORM dd_insert(
                    to_chain, substring(lines FROM start FOR (entry->'size')::integer), entry);
            END IF;
            start := start + (entry->'size')::integer;
        END LOOP;
        IF lost <> '[]' THEN
            RAISE SQLSTATE 'DD001';
        END IF;
        IF entry ? 'blanks' THEN
            UPDATE dd_entries SET line = dd_blanked(line, seq) WHERE (chain, seq) IN (
                SELECT * FROM dd_erasable(entry->'erased_runs', entry->'prefixes'));
        ELSIF entry ? 'secret' THEN
            UPDATE dd_secrets SET secret = convert_to(entry->>'secret', 'UTF8')
            WHERE name = 'signing.pem';
        END IF;
    EXCEPTION WHEN SQLSTATE 'DD001' THEN NULL;  -- which undoes what the others wrote
    END;
    RETURN jsonb_build_object('lost', lost, 'kid', (SELECT kid FROM dd_ledger));
END $$;

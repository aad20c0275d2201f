-- What reports add up. Both come from entries' facts. A run has no answer until it has ended, nor
-- if an earlier release wrote it.
ALTER TABLE dd_runs ADD answer text COLLATE "C";
CREATE INDEX ON dd_runs (started) WHERE answer IS NULL;

CREATE TABLE dd_tallies (
    position bigint NOT NULL,
    started text COLLATE "C",
    tenant text COLLATE "C",
    agent text COLLATE "C",
    owner text COLLATE "C",
    problem text COLLATE "C",
    approver text COLLATE "C",
    currency text COLLATE "C",
    runs integer,
    refused integer,
    withheld integer,
    approved integer,
    approvals integer,
    metered_runs integer,
    unmetered_runs integer,
    unpriced_runs integer,
    input_tokens bigint,
    output_tokens bigint,
    millionths bigint,
    rest integer
);
CREATE INDEX ON dd_tallies (started);

ALTER FUNCTION dd_derive RENAME TO dd_derive_look_ups;

CREATE FUNCTION dd_derive(to_chain text, place bigint, entry jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    of_run jsonb := '{}';
BEGIN
    PERFORM dd_derive_look_ups(to_chain, place, entry);
    IF entry ? 'tallies' THEN
        IF entry ? 'run' THEN
            UPDATE dd_runs SET answer = entry->'row'->>'answer' WHERE id = entry->>'run'
            RETURNING jsonb_build_object(
                'started', started, 'tenant', tenant, 'agent', agent, 'owner', owner) INTO of_run;
        END IF;
        INSERT INTO dd_tallies SELECT filled.* FROM jsonb_array_elements(entry->'tallies') tally,
            jsonb_populate_record(
                NULL::dd_tallies, tally || of_run || jsonb_build_object('position', place)) filled;
    END IF;
END $$;

CREATE TABLE {table} (
    queue      text        NOT NULL,
    key        bytea       NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (queue, key)
);
CREATE INDEX ON {table} (expires_at);

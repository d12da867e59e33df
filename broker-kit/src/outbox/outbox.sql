CREATE TABLE {table} (
    id          bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    version     smallint    NOT NULL DEFAULT 1,
    exchange    text        NOT NULL,
    routing_key text        NOT NULL,
    mandatory   boolean     NOT NULL DEFAULT true,
    message_id  text        NOT NULL DEFAULT gen_random_uuid()::text,
    properties  bytea       NOT NULL DEFAULT decode('0000', 'hex'),
    body        bytea       NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    failures    integer     NOT NULL DEFAULT 0,
    retry_at    timestamptz,
    last_error  text
);
CREATE INDEX ON {table} (retry_at, id);

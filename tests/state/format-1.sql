-- A request log of format 1, as SQLite dumps it.
BEGIN TRANSACTION;
CREATE TABLE memory (period INTEGER, rank INTEGER, available_bytes INTEGER, PRIMARY KEY (period, rank)) WITHOUT ROWID;
INSERT INTO "memory" VALUES(600000000,1,3);
CREATE TABLE ratios (
    period INTEGER, key TEXT, figure TEXT, numerator REAL, denominator REAL, PRIMARY KEY (period, key, figure)
) WITHOUT ROWID;
INSERT INTO "ratios" VALUES(600000000,'alice','cached_share',90.0,100.0);
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, time REAL, key TEXT, model TEXT, route TEXT, status INTEGER,
    prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER, first_token_s REAL
);
INSERT INTO "requests" VALUES(1,600000050.0,'alice','m','/v1/messages',200,100,90,2,0.1);
CREATE TABLE totals (name TEXT PRIMARY KEY, requests INTEGER, prompt_tokens INTEGER, completion_tokens INTEGER);
INSERT INTO "totals" VALUES('alice',1,100,2);
COMMIT;
PRAGMA user_version = 1;

-- A fingerprint is a digest of generated code. Records of earlier formats have none.
ALTER TABLE trials ADD COLUMN fingerprint TEXT;
ALTER TABLE selections ADD COLUMN fingerprint TEXT;

-- Each time that a whole model's library was run and judged. `problem` is NULL if it was right.
CREATE TABLE checks (
    id TEXT PRIMARY KEY,
    model INTEGER NOT NULL REFERENCES models,
    name TEXT NOT NULL,
    random_weights INTEGER NOT NULL,
    scope INTEGER NOT NULL REFERENCES scopes,
    fingerprint TEXT NOT NULL,
    device TEXT NOT NULL,
    problem TEXT,
    created REAL NOT NULL,
    imported INTEGER NOT NULL
);
CREATE INDEX checks_by_library ON checks (model, scope, fingerprint, imported, created);

-- What each config last compiled to, and with which compiler; NULL if it didn't compile. It only
-- saves compiling, so it is never exported.
CREATE TABLE compiled (
    scope INTEGER NOT NULL REFERENCES scopes,
    task INTEGER NOT NULL REFERENCES tasks,
    config INTEGER NOT NULL REFERENCES configs,
    compiler TEXT NOT NULL,
    fingerprint TEXT,
    PRIMARY KEY (scope, task, config)
) WITHOUT ROWID;

-- A JSON object: the compiler's alternatives that were taken, by name.
ALTER TABLE selections ADD COLUMN choices TEXT NOT NULL DEFAULT '{}';

-- Scopes and peaks gain a back end. SQLite can't alter a key, so the tables are made anew.
CREATE TABLE old_scopes AS SELECT * FROM scopes;
DROP TABLE scopes;
CREATE TABLE scopes (
    n INTEGER PRIMARY KEY,
    class TEXT NOT NULL,
    threads INTEGER NOT NULL,
    tvm_version TEXT NOT NULL,
    timing_method INTEGER NOT NULL,
    backend TEXT NOT NULL,
    UNIQUE (class, threads, tvm_version, timing_method, backend)
);
INSERT INTO scopes SELECT *, 'cpu' FROM old_scopes;
DROP TABLE old_scopes;

CREATE TABLE old_peaks AS SELECT * FROM peaks;
DROP TABLE peaks;
CREATE TABLE peaks (
    class TEXT NOT NULL,
    threads INTEGER NOT NULL,
    backend TEXT NOT NULL,
    flops REAL NOT NULL,
    PRIMARY KEY (class, threads, backend)
) WITHOUT ROWID;
INSERT INTO peaks SELECT class, threads, 'cpu', flops FROM old_peaks;
DROP TABLE old_peaks;

-- `precision` is the lowest that the library uses. `nodes` is a JSON object: by task, the ONNX
-- nodes of each call. `mix` is a JSON object with the calibration, or NULL if none was asked for.
ALTER TABLE selections ADD COLUMN precision TEXT NOT NULL DEFAULT 'float32';
ALTER TABLE selections ADD COLUMN library_bytes INTEGER;
ALTER TABLE selections ADD COLUMN nodes TEXT NOT NULL DEFAULT '{}';
ALTER TABLE selections ADD COLUMN mix TEXT;

-- Each precision that a model may go down to has records of its own.
CREATE TABLE old_models AS SELECT * FROM models;
DROP TABLE models;
CREATE TABLE models (
    n INTEGER PRIMARY KEY,
    digest TEXT NOT NULL,
    shapes TEXT NOT NULL,
    allowed_precision TEXT NOT NULL,
    UNIQUE (digest, shapes, allowed_precision)
);
INSERT INTO models SELECT *, 'float32' FROM old_models;
DROP TABLE old_models;

-- What it took to load the library and get its first answer.
ALTER TABLE model_timings ADD COLUMN load_ms REAL;
ALTER TABLE model_timings ADD COLUMN peak_memory_bytes INTEGER;

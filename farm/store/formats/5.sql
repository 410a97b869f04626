-- Whether other work on the device slowed the timing. Records of earlier formats count as quiet.
ALTER TABLE trials ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE selections ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE model_timings ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE nights ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0;

-- The model in float32, timed in turn with it. `ties` is a JSON list of the rivals, "default" and
-- "float32", from which it differed by no more than the noise.
ALTER TABLE model_timings ADD COLUMN float32_latency_ms REAL;
ALTER TABLE model_timings ADD COLUMN ties TEXT NOT NULL DEFAULT '[]';

-- Incidents are exported from now on. They have no id: equal ones are the same.
ALTER TABLE incidents ADD COLUMN imported INTEGER NOT NULL DEFAULT 0;
CREATE INDEX incidents_by_date ON incidents (created);

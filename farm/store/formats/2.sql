-- A JSON list of all the runs that timed a night's model again. Reports show them as one night.
ALTER TABLE nights ADD COLUMN later_runs TEXT NOT NULL DEFAULT '[]';

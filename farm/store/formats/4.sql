-- A JSON list: the task of each call, in the order in which the model makes them.
ALTER TABLE selections ADD COLUMN call_order TEXT NOT NULL DEFAULT '[]';

-- When the user accepted this night's regression.
ALTER TABLE nights ADD COLUMN accepted REAL;

-- What happened outside any run. It concerns this farm alone, so it is never exported.
CREATE TABLE incidents (
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    key TEXT NOT NULL,
    reason TEXT NOT NULL,
    created REAL NOT NULL
);

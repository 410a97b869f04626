-- One `farm compare` on one class. `ways` is a JSON list, in order of merit, and so is `notices`.
CREATE TABLE comparisons (
    id TEXT PRIMARY KEY,
    model INTEGER NOT NULL REFERENCES models,
    name TEXT NOT NULL,
    random_weights INTEGER NOT NULL,
    key TEXT NOT NULL,
    class TEXT NOT NULL,
    device TEXT NOT NULL,
    ways TEXT NOT NULL,
    notices TEXT NOT NULL,
    disturbed INTEGER NOT NULL,
    created REAL NOT NULL,
    imported INTEGER NOT NULL
);
CREATE INDEX comparisons_by_model ON comparisons (model, class, imported, created);

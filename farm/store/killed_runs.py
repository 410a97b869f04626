"""Runs whose process died before it could record their end."""

from farm.store.connection import Connection

_CLOCK_SLACK_SECONDS = 60


def mark_interrupted(db: Connection) -> None:
    """Such a run is taken to have ended with its last trial."""
    running = db.rows(
        """SELECT rowid, pid, started FROM runs
        WHERE status = 'running' AND typeof(pid) = 'integer' AND typeof(started) = 'real'"""
    )
    for rowid, pid, started in running:
        if not is_alive(pid, started):
            with db.writing():
                db.change(
                    """UPDATE runs SET status = 'interrupted', finished = coalesce(
                        (SELECT max(latest) FROM tallies WHERE run = runs.id), started)
                    WHERE rowid = ? AND status = 'running'""",
                    (rowid,),
                )


def is_alive(pid: int | None, started: float) -> bool:
    if pid is None or pid <= 0:
        return False
    import psutil

    try:
        process = psutil.Process(pid)
        # A process that is younger than the run only inherited its number.
        return (
            process.create_time() <= started + _CLOCK_SLACK_SECONDS
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.Error:
        return False

"""The compiler's data: graphs, tasks, configs and programs. Nothing here knows a target."""

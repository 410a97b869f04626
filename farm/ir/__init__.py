"""The compiler's plain data: targets, graphs, tasks, configs and programs."""

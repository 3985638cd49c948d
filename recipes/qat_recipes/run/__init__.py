"""One run of a task: its settings, its stages, its folder and its export."""

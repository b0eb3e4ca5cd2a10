"""Where trials run: this process, worker processes, or Ray."""

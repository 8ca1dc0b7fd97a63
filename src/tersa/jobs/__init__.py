"""One job per module: what the commands do, reachable from Python."""

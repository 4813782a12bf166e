"""Several learners in one run. The first leads: it alone evaluates, logs, saves and runs the callbacks."""

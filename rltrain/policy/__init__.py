"""One policy: from raw steps to actions and to losses."""

"""The user's own modules: finding them, copying them into runs and jobs, and noticing when they change."""

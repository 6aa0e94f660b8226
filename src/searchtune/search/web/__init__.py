"""Remote search backends: web providers, JSON endpoints and users' Python functions."""

"""HTTP servers for an agent and for a preference model."""

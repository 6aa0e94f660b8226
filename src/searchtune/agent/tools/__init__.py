"""The tools that the policy can call."""

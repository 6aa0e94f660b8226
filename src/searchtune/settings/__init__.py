"""All settings, declared once. TOML keys, CLI flags, keyword arguments and help text derive from these classes."""

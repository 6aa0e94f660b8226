"""The parts of the `eval` command: its validated plan, its episodes and its summary."""

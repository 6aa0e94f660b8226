"""Running a recipe file: `run`, `quickstart`, dry runs and pilots."""

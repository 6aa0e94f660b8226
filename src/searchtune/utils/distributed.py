"""The rank and world size that torchrun sets in the environment, without importing torch."""

import os


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0

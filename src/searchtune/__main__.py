"""The command-line entry point."""

import gc


def main() -> None:
    gc.disable()  # imports create no garbage, and collections would take 20% of the start-up time
    from searchtune import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()

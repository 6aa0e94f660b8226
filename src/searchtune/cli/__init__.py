"""The command-line entry point: registers every command and maps exceptions to exit statuses."""

import errno
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from typing import NoReturn

from cyclopts import CycloptsError
from pydantic import ValidationError

# Importing a module registers its commands.
from searchtune.cli import ask, data, evaluate, export, index, preference, recipe, serve, train  # noqa: F401
from searchtune.cli.app import app
from searchtune.cli.docstring_cache import install_docstring_cache
from searchtune.cli.output import ConsoleHandler, sanitize_text
from searchtune.settings.base import Settings
from searchtune.settings.services import ServiceSettings
from searchtune.utils.distributed import get_rank
from searchtune.utils.errors import InputError, RunError, ServiceError
from searchtune.utils.logging import logger
from searchtune.utils.signals import SigtermInterrupt, handle_sigterm

EXIT_RUN_ERROR = 1
EXIT_INPUT_ERROR = 2
EXIT_SIGINT = 130
EXIT_SIGTERM = 143


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, which defaults to `sys.argv`. Only rank 0 writes to stdout."""
    install_docstring_cache()
    handler = ConsoleHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with handle_sigterm(), redirect_stdout(StringIO()) if get_rank() else nullcontext():
            app(arguments, exit_on_error=False, print_error=False)
    except InputError as error:
        _exit_with_message(f"Error: {error}", EXIT_INPUT_ERROR)
    except CycloptsError as error:
        cause = error.__cause__
        message = _format_validation_error(cause) if isinstance(cause, ValidationError) else str(error)
        _exit_with_message(f"Error: {message}", EXIT_INPUT_ERROR)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += "; free disk space, then run the same command to resume"
        _exit_with_message(f"Error: {message}", EXIT_RUN_ERROR)
    except (RunError, ServiceError) as error:
        _exit_with_message(f"Error: {error}", EXIT_RUN_ERROR)
    except KeyboardInterrupt as interrupt:
        status = EXIT_SIGTERM if isinstance(interrupt, SigtermInterrupt) else EXIT_SIGINT
        _exit_with_message("Interrupted. Run the same command to resume.", status)
    finally:
        logger.removeHandler(handler)


def _format_validation_error(error: ValidationError) -> str:
    """Name a top-level field of `ServiceSettings` with the `grading.` prefix that its flag has."""
    message = Settings.format_validation_error(error)
    return re.sub(rf"^`(?=({'|'.join(ServiceSettings.model_fields)})\b)", "`grading.", message)


def _exit_with_message(message: str, status: int) -> NoReturn:
    print(sanitize_text(message), file=sys.stderr)
    sys.exit(status)

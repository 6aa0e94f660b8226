"""Downloading a Tinker checkpoint's adapter files, through a temporary export as Tinker's own CLI does."""

from pathlib import Path
from uuid import uuid4

import httpx2

from searchtune.inference.tinker import (
    create_rest_client,
    delete_checkpoint,
    get_service_client,
    translate_tinker_errors,
)
from searchtune.models.directory import ADAPTER_FILE, ADAPTER_WEIGHTS_FILE
from searchtune.utils.errors import RunError

_EXPORT_TTL_SECONDS = 24 * 3600  # Tinker deletes the export if this process cannot
_READ_TIMEOUT_SECONDS = 60


def download_adapter(checkpoint_path: str, output_directory: Path) -> None:
    """Write only the two adapter files, so that the server never chooses a local path."""
    with translate_tinker_errors():
        client = get_service_client().create_training_client_from_state(checkpoint_path).result()
        export = client.save_weights_external(f"searchtune-{uuid4().hex[:12]}", _EXPORT_TTL_SECONDS).result()
    try:
        with translate_tinker_errors():
            urls = create_rest_client().get_external_weights_urls(export.path).result().urls
        for name in (ADAPTER_FILE, ADAPTER_WEIGHTS_FILE):
            if name not in urls:
                raise RunError(f"Tinker: the export of {checkpoint_path} has no {name}")
            _download_file(urls[name], output_directory / name)
    finally:
        delete_checkpoint(export.path)


def _download_file(signed_url: str, path: Path) -> None:
    """`signed_url` is a credential, so errors do not quote it."""
    try:
        with httpx2.stream("GET", signed_url, timeout=_READ_TIMEOUT_SECONDS, follow_redirects=True) as response:
            if response.is_success:
                with path.open("wb") as file:
                    file.writelines(response.iter_bytes())
                return
            cause = f"HTTP {response.status_code}"
    except httpx2.HTTPError as error:
        cause = type(error).__name__
    raise RunError(f"Tinker: could not download {path.name} ({cause}); run the command again")

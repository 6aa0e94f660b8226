"""Resolves a `--search` value to a search backend, and validates the backend's settings."""

import json
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from searchtune.search.base import Search
from searchtune.search.index.local_search import Index, open_index
from searchtune.search.web.json_source import JsonSource
from searchtune.search.web.plugin_source import PluginSource
from searchtune.search.web.providers import PROVIDERS
from searchtune.search.web.remote_search import PagedSearch, RemoteSearch
from searchtune.settings.backend import PATH_KEYS, BackendSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.plugins import resolve_plugin_path
from searchtune.utils.run_directory import read_toml

_PLUGIN_PATTERN = re.compile(r"(.+\.py|[\w.]{2,}):[^\W\d][\w.]*")
_HTTP_KEYS = ("url", "key_variable", "key_header", "key_prefix", "user", "ca_file", "headers", "method", "request")


def open_search(search: PathLike | BackendSettings | Search, live: bool = False) -> Search:
    """Build a backend, validating its settings and API key without sending a request.

    Set `live` for end users' questions, whose results must be fresh and private: the disk cache is then used only if
    the settings request it.
    """
    if not isinstance(search, str | os.PathLike | BackendSettings):
        return search
    settings = resolve_search_settings(search)
    if not settings:
        assert not isinstance(search, BackendSettings)
        return open_index(Path(search))
    is_cache_requested = bool(settings.cache or settings.cache_days or settings.offline)
    use_cache = settings.caches_responses and (is_cache_requested or not live)
    search_class = PagedSearch if settings.web else RemoteSearch
    if provider := PROVIDERS.get(settings.provider):
        return search_class(JsonSource(provider, settings), settings, use_cache)
    plugin = PluginSource(settings.provider)
    if plugin.has_pages:
        return PagedSearch(plugin, settings, use_cache, plugin.page)
    return search_class(plugin, settings, use_cache)


def resolve_search_settings(search: PathLike | BackendSettings) -> BackendSettings | None:
    """Return the backend's settings with provider defaults, or None for a local index.

    An existing directory takes precedence over a provider of the same name.
    """
    if isinstance(search, BackendSettings):
        return _finalize_settings(search, "search")
    spec = os.fspath(search)
    if os.path.isdir(spec):  # noqa: PTH112 (unlike `Path.is_dir`, it never raises on overlong names)
        return None
    name, _, url = spec.partition(":")
    if name.lower() in PROVIDERS and not url.isidentifier():
        return _finalize_settings(BackendSettings.parse({"provider": name, "url": url or None}, "--search"), "--search")
    if re.match(r"https?://", spec):
        raise InputError("--search: prefix the URL with the kind of server, as in searxng:URL or opensearch:URL")
    if spec.lower().endswith(".toml"):
        return _finalize_settings(_read_settings(Path(spec).expanduser()), spec)
    if _PLUGIN_PATTERN.fullmatch(spec):
        return BackendSettings(provider=spec)
    if matches := get_close_matches(name.lower(), PROVIDERS, n=1, cutoff=0.75):
        raise InputError(f"--search {name}: no such directory or provider; the nearest is `{matches[0]}`")
    return None


def get_search_price(search: Search) -> float | None:
    """Return dollars per 1,000 searches, or None if unknown."""
    if isinstance(search, Index):
        return 0
    return search.price if isinstance(search, RemoteSearch) else None


def get_search_spending(search: Search) -> list[Row]:
    return search.get_spending() if isinstance(search, RemoteSearch) else []


def _read_settings(path: Path) -> BackendSettings:
    """The keys may be at the top level or under `[search]`, so that a recipe file is accepted too."""
    values = read_toml(path)
    search_table = values.get("search")
    settings = BackendSettings.parse(search_table if isinstance(search_table, dict) else values, str(path))
    top_level_keys = values.keys() & BackendSettings.model_fields
    if isinstance(search_table, dict) and top_level_keys:
        raise InputError(f"{path}: move `{min(top_level_keys)}` under `[search]`")
    absolute_paths = {
        key: str((path.parent / Path(value).expanduser()).resolve())
        for key in PATH_KEYS
        if (value := getattr(settings, key))
    }
    return settings.model_copy(
        update=absolute_paths | {"provider": resolve_plugin_path(settings.provider, path.parent)}
    )


def _finalize_settings(overrides: BackendSettings, source: str) -> BackendSettings:
    """Apply the provider's defaults, and raise the first validation error, prefixed with `source`."""
    name = overrides.provider.strip().lower()
    if provider := PROVIDERS.get(name):
        defaults = BackendSettings.parse({"provider": name} | provider.defaults)
        settings = overrides.model_copy(update={"provider": name}).apply_defaults(defaults)
        errors = list(_find_provider_errors(settings))
        for key in provider.priced_by:
            if overrides.price is None and settings.request.get(key) != defaults.request.get(key):
                errors.append(f"`request.{key}` can change the price, so set `price` too")
        if settings.user and not settings.key_variable:
            errors.append("`user` needs `key_variable`, the environment variable that contains the password")
    else:
        settings = overrides
        errors = list(_find_plugin_errors(settings))
    if settings.spending_cap is not None and settings.price is None:
        errors.append("`spending_cap` cannot be enforced without a `price`")
    if settings.offline and not settings.caches_responses:
        errors.append("`offline` needs the `cache` that contains the saved responses")
    if errors:
        raise InputError(f"{source}: {errors[0]}")
    return settings


def _find_provider_errors(settings: BackendSettings) -> Iterator[str]:
    name = settings.provider
    if not settings.url:
        yield f"{name} needs its server's address, as {name}:http://HOST:PORT or as `url`"
    if "{query}" not in json.dumps(settings.request):
        yield f"{name} needs a `request` with `{{query}}` in it"


def _find_plugin_errors(settings: BackendSettings) -> Iterator[str]:
    if not _PLUGIN_PATTERN.fullmatch(settings.provider):
        yield f"`provider` must be module:object or one of: {', '.join(PROVIDERS)}"
    for key in [key for key in _HTTP_KEYS if getattr(settings, key)] + list(settings.fields.dump_all()):
        yield f"`{key}` has no effect on a module:object provider"

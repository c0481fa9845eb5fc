"""From a YAML file, a preset's name or a mapping, plus `key.path=value` overrides, to a `Config`."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from forest_jax.config import plugins
from forest_jax.config.drafter import DRAFTER_PATHS, OPTIONS_BY_KIND, DrafterOptions
from forest_jax.config.schema import parse
from forest_jax.config.sections import Config, ForestConfig, PluginsConfig
from forest_jax.config.yaml_text import line_of, load_yaml
from forest_jax.errors import InputError, first_line, nearest
from forest_jax.text_files import STANDARD_INPUT, name_of, read_text

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
_Settings = dict[str, Any]  # a config's sections before they are validated

# A wheel holds the presets inside the package; a checkout holds them beside it.
_PRESET_FOLDERS = (Path(__file__).parents[1] / "presets", Path(__file__).parents[2] / "configs")
_DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"))
_PATH_KEYS = (*DRAFTER_PATHS, "backbone", "template_file")
_PATH_OR_HUB_ID_KEYS = ("model", "backbone")
# An override of these is text as it stands. YAML would read "###" as a comment, and "Q:" as a mapping.
_TEXT_KEYS = (
    "plugins",
    "target.model",
    "target.revision",
    *(f"drafter.{key}" for key in DRAFTER_PATHS),
    "drafter.revision",
    "training.backbone",
    "sampling.stop",
    "sampling.cache_salt",
    "chat.template_file",
    "chat.template_name",
)
# So is one of these, even if it begins as a list or a quotation does.
_PATTERN_KEYS = tuple(
    f"sampling.{prefix}{form}"
    for prefix in ("guided_", "structured_outputs.")
    for form in ("regex", "grammar", "whitespace_pattern")
)
_OF_RETRIEVAL = ("max_ngram", "successors", "table", "share_outputs")
# These describe the drafter and the load, and not the search, so they stay when a method is applied.
_NOT_OF_A_METHOD = {
    "drafter": ("kind", "model", "revision", "dtype", "vocabulary", *_OF_RETRIEVAL),
    "forest": ("budget",),
}


class _Override(NamedTuple):
    """A new value for the key with this dotted path."""

    key: str
    value: Any

    @classmethod
    def parse(cls, override: str) -> "_Override":
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} is not of the form key.path=value")
        is_text = key in _PATTERN_KEYS or (key in _TEXT_KEYS and not text.startswith(("[", '"', "'")))
        if is_text and text != "null":
            return cls(key, text)
        try:
            return cls(key, load_yaml(text))
        except (yaml.YAMLError, ValueError, RecursionError):
            raise InputError(f"{key}: {text!r} is not a YAML value") from None

    def apply(self, settings: _Settings) -> None:
        *parents, last = self.key.split(".")
        for parent in parents:
            settings = settings.setdefault(parent, {})
            if not isinstance(settings, dict):
                raise InputError(f"{self.key}: {parent} is a value, and has no keys")
        settings[last] = self.value

    def touches(self, key: str) -> bool:
        """Whether it sets this key, a key inside it, or a section around it."""
        return f"{key}.".startswith(f"{self.key}.") or self.key.startswith(f"{key}.")


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read and validate a config, after importing its plugins.

    Paths in a file are relative to that file. Those in a pipe, a mapping or an override are relative to the working
    directory.
    """
    changes = [_Override.parse(override) for override in overrides]
    if isinstance(source, Mapping):
        return _resolve(copy.deepcopy(dict(source)), changes)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"config must be a file, a preset's name or a mapping, not a {type(source).__name__}")
    path = _find(Path(source))
    text = read_text(path)
    settings = _read(path, text)
    try:
        return _resolve(settings, changes)
    except InputError as error:
        key = str(error).partition(": ")[0]
        line = line_of(text, key.split("."))
        if line is None or any(change.touches(key) for change in changes):
            raise
        raise InputError(f"{name_of(path)}, line {line}: {error}") from error.__cause__


def _resolve(settings: _Settings, changes: list[_Override]) -> Config:
    settings = {section: keys for section, keys in settings.items() if keys is not None}
    _load_plugins(settings, changes)
    _drop_replaced_drafter(settings, changes)
    # Which method applies, and to what, is settled before the method. Single keys then go over it.
    for change in changes:
        if change.key in ("method", "drafter", "drafter.kind", "forest"):
            change.apply(settings)
    if settings.get("method") is not None:
        _apply_method(settings, overridden={change.key for change in changes})
    for change in changes:
        if change.key not in ("drafter", "forest"):
            change.apply(settings)
    _add_automatic_parts(settings)
    return parse(Config, settings)


def _load_plugins(settings: _Settings, changes: list[_Override]) -> None:
    listed = dict(changes).get("plugins", settings.get("plugins"))
    plugins.load_plugins(parse(PluginsConfig, {"plugins": listed}).plugins)


def _drop_replaced_drafter(settings: _Settings, changes: list[_Override]) -> None:
    """The file's drafter keys describe the file's drafter, so they go when an override asks for another kind."""
    kind = _read_method(settings["method"])["drafter"]["kind"] if settings.get("method") else None
    drafter = settings.get("drafter")
    if not isinstance(drafter, dict):
        return
    kind = drafter.get("kind", kind)
    if any(key == "drafter.kind" and kind not in (value, "none", None) for key, value in changes):
        del settings["drafter"]
        settings.pop("method", None)


def _apply_method(settings: _Settings, overridden: set[str]) -> None:
    """Fill in a method's search. A method that is asked for by an override also replaces the file's own search."""
    method = _read_method(settings["method"])
    kind = method["drafter"]["kind"]
    drafter = settings.get("drafter")
    if isinstance(drafter, dict) and drafter.get("kind") == OPTIONS_BY_KIND[kind].builds_on:
        drafter["kind"] = kind
    for section, kept in _NOT_OF_A_METHOD.items():
        own = settings.get(section, {})
        if not isinstance(own, dict):
            continue
        if "method" in overridden and section not in overridden:
            own = {key: value for key, value in own.items() if key in kept}
        search = {key: value for key, value in method[section].items() if key not in kept or key == "kind"}
        settings[section] = search | own


def _add_automatic_parts(settings: _Settings) -> None:
    drafter = settings.get("drafter")
    forest = settings.get("forest", {})
    if not isinstance(drafter, dict) or not isinstance(forest, dict):
        return
    options = OPTIONS_BY_KIND.get(str(drafter.get("kind")))
    if options is not None and forest.get("budget") in (None, "auto"):
        settings["drafter"] = options.automatic_parts(drafter) | drafter


def drafter_options(keys: Mapping[str, Any], forest: ForestConfig) -> DrafterOptions:
    """Validate a `drafter` section as it would be in a config with this `forest`."""
    settings = {"drafter": dict(keys), "forest": {"budget": forest.budget}}
    _add_automatic_parts(settings)
    return parse(Config, settings).drafter


def preset_folder() -> Path:
    """The folder of the configs and drafters that ship."""
    return next(folder for folder in _PRESET_FOLDERS if folder.is_dir())


def _find(path: Path) -> Path:
    """The file at this path, or else the preset of this name."""
    path = path.expanduser()
    if path == STANDARD_INPUT or (path.exists() and not path.is_dir()):
        return path
    presets = {preset.stem: preset for preset in preset_folder().rglob("*.yaml")}
    if str(path) in presets:
        return presets[str(path)]
    hint = f"for a preset, {nearest(path.stem, presets)}"
    if path.is_dir() or (len(path.parts) == 2 and path.suffix not in (".yaml", ".yml", ".json")):
        hint = f"a model goes to --model or Engine.from_model, and {hint}"
    raise InputError(f"config {str(path)!r} is neither a file nor a preset; {hint}")


def _read_method(method: object) -> _Settings:
    name = str(method)
    files = {path.stem: path for path in (preset_folder() / "methods").glob("*.yaml")}
    if name not in files:
        raise InputError(f"method: unknown method {name!r}; {nearest(name, files)}")
    return _read(files[name], read_text(files[name]))


def _read(path: Path, text: str) -> _Settings:
    try:
        settings = load_yaml(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name_of(path)}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{name_of(path)}: {first_line(error)}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{name_of(path)} must hold a mapping of sections, such as 'target: {{model: ...}}'")
    is_piped = not path.is_file() or path.parent in _DESCRIPTOR_FOLDERS
    folder = Path() if is_piped else path.parent
    for section in settings.values():
        if isinstance(section, dict):
            _anchor_paths(section, folder)
    if "plugins" in settings:
        settings["plugins"] = _anchor_plugins(settings["plugins"], folder)
    return settings


def _anchor_paths(section: dict[str, Any], folder: Path) -> None:
    """Make a section's paths absolute. A name that may be a hub id is a path only if it exists or starts with a dot."""
    for key in _PATH_KEYS:
        name = section.get(key)
        if not isinstance(name, str) or not name:
            continue
        beside = folder / Path(name).expanduser()
        if key not in _PATH_OR_HUB_ID_KEYS or beside.exists() or name.startswith("."):
            section[key] = str(beside.absolute())


def _anchor_plugins(listed: Any, folder: Path) -> Any:
    """Make the paths among one plugin or a list of them absolute."""
    if isinstance(listed, list):
        return [_anchor_plugins(plugin, folder) for plugin in listed]
    if isinstance(listed, str) and plugins.is_file(listed):
        return str((folder / Path(listed).expanduser()).absolute())
    return listed

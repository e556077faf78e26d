"""Find and load the config that --config names: a file, a model's folder, or a name in the Hugging Face cache."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from layertrack.errors import LayerTrackError

Section = dict[str, Any]
INSTEAD = "Pass the model's config.json or its folder, or --num-layers in its place."
# Qwen/Qwen3-8B, gpt2
_MODEL_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_LARGEST_CONFIG_BYTES = 16 << 20


def is_model_name(given: Path) -> bool:
    return not os.path.lexists(given) and bool(_MODEL_NAME.fullmatch(given.as_posix()))


def cached_model(name: Path) -> Path:
    folder = _hub_cache() / "--".join(["models", *name.parts])
    if not folder.is_dir():
        raise LayerTrackError(
            f"cannot read the config {name}: there is no such file or folder, and no such model in the Hugging Face "
            f"cache (looked for {folder}; nothing is downloaded). {INSTEAD}"
        )
    return folder


def _hub_cache() -> Path:
    setting = os.environ.get
    home = setting("HF_HOME") or os.path.join(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(
        os.path.expanduser(setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub"))
    )


def revisions(folder: Path) -> list[Path]:
    """The folders that may hold the model: the folder itself, or a cache's snapshots."""
    snapshots = sorted(folder.glob("snapshots/*"))
    reference = folder / "refs" / "main"
    current = reference.read_text("utf-8", "replace").strip() if reference.is_file() else None
    if config_sets(folder):
        return [folder]
    usable = [snapshot for snapshot in snapshots if config_sets(snapshot)]
    return [snapshot for snapshot in usable if snapshot.name == current] or usable


def config_sets(folder: Path) -> list[list[Path]]:
    """Each set describes the whole model, the likeliest first. A Diffusers pipeline has a config for each part."""
    parts = [folder / "transformer" / "config.json", *sorted(folder.glob("text_encoder*/config.json"))]
    sets = ([folder / "config.json"], [folder / "params.json"], parts)
    return [present for paths in sets if (present := [path for path in paths if path.is_file()])]


def load(path: Path, depth_keys: Collection[str]) -> Section:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_CONFIG_BYTES + 1)
        if len(data) > _LARGEST_CONFIG_BYTES:
            raise LayerTrackError(
                f"the config {path} is over the limit of {_LARGEST_CONFIG_BYTES >> 20} MiB. {INSTEAD}"
            )
        # The keys that matter are ASCII, so text in a legacy encoding does no harm.
        text = data.decode(json.detect_encoding(data), "replace")
        config = json.loads(text, object_pairs_hook=_stating_once(depth_keys))
    except OSError as error:
        raise LayerTrackError(f"cannot read the config {path}: {error.strerror}. {INSTEAD}") from None
    except (ValueError, RecursionError) as error:
        raise LayerTrackError(f"the config {path} is not valid JSON: {error}. {INSTEAD}") from None
    if not isinstance(config, dict):
        raise LayerTrackError(f"the config {path} is not a JSON object. {INSTEAD}")
    return config


def _stating_once(keys: Collection[str]) -> Callable[[list[tuple[str, Any]]], Section]:
    def section_of(members: list[tuple[str, Any]]) -> Section:
        section = dict(members)
        for key, value in members:
            if key in keys and value is not section[key] and value != section[key]:
                raise LayerTrackError(
                    f"the config states {key} twice, with different values. Remove one, or use --num-layers instead."
                )
        return section

    return section_of


def whole_number(value: object) -> int | None:
    """People and their tools also write 6 as "6" and 6.0."""
    whole = re.fullmatch(r"(\d{1,9})(?:\.0*)?", str(value).strip())
    return int(whole[1]) if whole else None

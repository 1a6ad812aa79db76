"""A run's own files, checked against the sealed copy of them in `run-record.json`. No JAX.

The record is always written first and in one move, and the files follow from it. So a file that
is lost, damaged or one write behind is restored, and only one that was edited is refused.
"""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtrain.config import changes, yaml_text
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import as_plain, parse_stored, read_stored
from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.storage.cache import digest
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.run_folder import write_file

logger = logging.getLogger(__name__)

RECORD = "run-record.json"
CONFIG = "config.yaml"
_EARLIER_CONFIG = re.compile(r"config-until-([0-9]+)\.yaml")


@dataclasses.dataclass(frozen=True)
class StoredFiles:
    """What a run's files must hold.

    Attributes:
        files: `config.yaml` and the recipe's files, as texts by name.
        earlier: the texts of earlier configs, by the last step that each trained.
        replaced: while files are being rewritten, the hashes of what they held.
    """

    files: Mapping[str, str]
    earlier: Mapping[int, str] = dataclasses.field(default_factory=dict)
    replaced: Mapping[str, str] = dataclasses.field(default_factory=dict)


def stored_config(run_dir: Path) -> Config:
    """The config of a run whose files are verified, for the commands that only read it."""
    recorded = recorded_config(run_dir)
    config = changes.with_same_source(recorded, read_stored(run_dir))
    if edits := changes.compare(recorded, config):
        logger.warning(
            "%s is not what the run was trained with, and is used as it is now: %s. To undo "
            "that, delete the file: it is then restored.",
            *(run_dir / CONFIG, "; ".join(edits)),
        )
    return config


def recorded_config(run_dir: Path) -> Config:
    """The config that a run last trained with, once its files are verified.

    Raises:
        ConfigError: if a file was edited, apart from keys of the config that a resume may change.
    """
    record = read_record(run_dir) if saved_steps(run_dir) else None
    if record is None:
        return read_stored(run_dir)
    recorded = parse_stored(record.files[CONFIG], run_dir)
    for name, text in record.files.items():
        file = run_dir / name
        found = _read(file)
        if found == _plain(text):
            continue
        if found is not None and digest(found) == record.replaced.get(name):
            _restore(file, text, "was left unwritten by a run that was killed")
        elif found is None:
            _restore(file, text, "is missing")
        elif _is_cut(found, text):
            _restore(file, text, "is damaged")
        elif name == CONFIG:
            _check_config(file, text, recorded)
        else:
            _check_file(file, found, text)
    return recorded


def mend_lost_config(run_dir: Path) -> None:
    """For `--config RUN/config.yaml`, where a slip in an edit is an error, and not damage."""
    if (record := read_record(run_dir, quiet=True)) is not None:
        found = _read(run_dir / CONFIG)
        if found is None or _is_cut(found, record.files[CONFIG]):
            recorded_config(run_dir)


def read_record(run_dir: Path, *, quiet: bool = False) -> StoredFiles | None:
    """None for a run that has no record, or a damaged one."""
    if (text := _read(run_dir / RECORD)) is None:
        return None
    try:
        sealed = json.loads(text)
        if digest(fields := sealed["record"]) == sealed["sha256"]:
            earlier = {int(step): config for step, config in fields["earlier"].items()}
            return StoredFiles(fields["files"], earlier, fields["replaced"])
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    if not quiet:
        logger.warning(
            "%s is damaged, so the files beside it are taken as they are. A resume writes it anew.",
            run_dir / RECORD,
        )
    return None


def record_from_files(run_dir: Path) -> StoredFiles:
    """The configs in a folder that has no record."""
    earlier = {step: _read(file) or "" for step, file in _earlier_files(run_dir).items()}
    return StoredFiles({CONFIG: yaml_text.dump(as_plain(read_stored(run_dir)))}, earlier)


def write_record(run_dir: Path, record: StoredFiles) -> None:
    """Makes the folder hold `record` and its files. Only for the holder of the run's lock."""
    found = {name: _read(run_dir / name) for name in record.files}
    outdated = [name for name, text in record.files.items() if found[name] != _plain(text)]
    replaced = {name: digest(found[name]) for name in outdated if found[name] is not None}
    _seal(run_dir, StoredFiles(record.files, record.earlier, replaced))
    for name in outdated:
        write_file(run_dir / name, record.files[name])
    write_earlier_configs(run_dir, record)
    if replaced:
        _seal(run_dir, StoredFiles(record.files, record.earlier))


def write_earlier_configs(run_dir: Path, record: StoredFiles) -> None:
    """Makes the `config-until-STEP.yaml` files those of `record`."""
    for step, text in record.earlier.items():
        _write_if_other(run_dir / f"config-until-{step}.yaml", text)
    for step, file in _earlier_files(run_dir).items():
        if step not in record.earlier:
            file.unlink()


def _earlier_files(run_dir: Path) -> dict[int, Path]:
    names = (_EARLIER_CONFIG.fullmatch(file.name) for file in run_dir.glob("config-until-*"))
    return {int(name[1]): run_dir / name[0] for name in names if name}


def _seal(run_dir: Path, record: StoredFiles) -> None:
    earlier = {str(step): text for step, text in sorted(record.earlier.items())}
    fields = {"files": dict(record.files), "earlier": earlier, "replaced": dict(record.replaced)}
    _write_if_other(run_dir / RECORD, json.dumps({"sha256": digest(fields), "record": fields}))


def _write_if_other(file: Path, text: str) -> None:
    if _read(file) != _plain(text):
        write_file(file, text)


def _read(file: Path) -> str | None:
    try:
        return _plain(file.read_bytes().decode(errors="replace"))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror or error}.") from None


def _plain(text: str) -> str:
    """`text` without what an editor or git may add on another system."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _is_cut(found: str, text: str) -> bool:
    """Whether `found` is `text` with its end lost or a stretch zeroed."""
    kept, zeroed, _ = found.partition("\0")
    return _plain(text).startswith(kept) and (bool(zeroed) or kept.rstrip() != text.rstrip())


def _check_config(file: Path, text: str, recorded: Config) -> None:
    try:
        config = read_stored(file.parent)
    except ConfigError as error:
        return _restore(file, text, f"is damaged ({error})", keep=True)
    if edits := changes.refused(recorded, changes.with_same_source(recorded, config)):
        raise _refusal(file, f" ({'; '.join(edits):.600})")


def _check_file(file: Path, found: str, text: str) -> None:
    if found.rstrip("\n") == _plain(text).rstrip("\n"):
        return
    if (expected := _as_json(text)) is None:
        raise _refusal(file)
    if (content := _as_json(found)) is None:
        _restore(file, text, "is damaged", keep=True)
    elif content != expected:
        raise _refusal(file)


def _as_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=list)
    except (ValueError, RecursionError):
        return None


def _refusal(file: Path, detail: str = "") -> ConfigError:
    return ConfigError(
        f"{file} has been changed or damaged since the run wrote it{detail}, so it no longer "
        "describes the run's weights. Undo the change, or delete the file and run the command "
        f"again: it is then restored from {RECORD}."
    )


def _restore(file: Path, text: str, fault: str, *, keep: bool = False) -> None:
    """With `keep`, what the file held is set aside: it may be somebody's edit."""
    aside = file.with_name(f"{file.name}.damaged")
    try:
        if keep:
            aside.write_bytes(file.read_bytes())
        write_file(file, text)
    except (OSError, CheckpointError) as error:
        if _read(file) == _plain(text):  # Another process of the job was quicker.
            return
        raise ConfigError(
            f"{file} {fault}, and cannot be restored there: {error}. Copy the run to a folder "
            "that can be written, and run the command on the copy."
        ) from None
    kept = f", and what it held is kept as {aside.name}" if keep else ""
    logger.warning("%s %s. It is restored from %s%s.", file, fault, RECORD, kept)

"""Models from and to the Hugging Face hub. Its own client brings its cache, tokens and mirrors."""

import contextlib
import glob
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# What a server or an export needs beside the weights, if the model has them.
OPTIONAL = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
# Either of the first two may hold the chat template, and the third lists what ends a turn.
OF_FORMAT = ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
FILES_AT_ONCE = 8
# An export lists its files in this one.
RECORD = "arc_train.json"


class HubError(Exception):
    """Its arguments are the cause, a hint, and whether the model's name is at fault."""


def download(name: str, weights: bool, revision: str | None = None) -> Path:
    """The folder of the model's snapshot, which is named after its commit."""
    if not weights or not sys.stderr.isatty():
        disable_progress_bars()
    else:
        enable_progress_bars()
    try:
        return _fetch(name, weights, revision)
    # The client lets the errors of its HTTP library through, and has changed that library before.
    except Exception as error:
        raise _explain(name, error) from error


def _fetch(name: str, weights: bool, revision: str | None) -> Path:
    """File by file, as transformers does: not every mirror can list a commit's files."""
    folder = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent

    def fetch(file: str, offline: bool = False) -> None:
        huggingface_hub.hf_hub_download(name, file, revision=folder.name, local_files_only=offline)

    def fetch_if_there(files: list[str]) -> None:
        # Without a network, the client would try each of them for over 20 seconds.
        missing = [file for file in files if not (folder / file).exists()]
        offline = bool(missing) and not _answers(name)
        for file in missing:
            with contextlib.suppress(errors.EntryNotFoundError):
                fetch(file, offline)

    fetch("tokenizer.json")
    fetch_if_there(OF_FORMAT)
    if not weights:
        return folder
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        list(threads.map(fetch, _weight_files(name, folder)))
    fetch_if_there(OPTIONAL)
    return folder


def _answers(name: str) -> bool:
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except Exception as error:
        return isinstance(error, errors.HfHubHTTPError)
    return True


def _weight_files(name: str, snapshot: Path) -> set[str]:
    if (snapshot / WEIGHTS).exists():
        return {WEIGHTS}
    try:
        index = huggingface_hub.hf_hub_download(name, INDEX, revision=snapshot.name)
    except errors.EntryNotFoundError:
        return {WEIGHTS}
    return set(json.loads(Path(index).read_bytes())["weight_map"].values())


def missing_bytes(name: str, snapshot: str | Path) -> int:
    """The size of the weights that the snapshot lacks. Fails if the hub cannot give them."""
    folder = Path(snapshot)
    try:
        missing = [file for file in _weight_files(name, folder) if not (folder / file).exists()]
        urls = [huggingface_hub.hf_hub_url(name, file, revision=folder.name) for file in missing]
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)
    except Exception as error:
        raise _explain(name, error) from error


def upload(folder: Path, name: str, public: bool) -> str:
    """Returns the repository's URL. Only the files of an earlier export are replaced or deleted."""
    try:
        url = huggingface_hub.create_repo(name, private=not public, exist_ok=True)
        if not public and not huggingface_hub.model_info(url.repo_id).private:
            hint = f"add --public to publish it, or name another; the export is in {folder}"
            raise HubError(f"`{name}` is a public repository", hint, True)
        # An earlier export may have had other shards, or have been of the other kind.
        stale = [glob.escape(file) for file in _earlier_export(url.repo_id, folder)]
        huggingface_hub.upload_folder(
            repo_id=url.repo_id, folder_path=folder, delete_patterns=stale or None
        )
    except HubError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = f"check the name, and that HF_TOKEN may write; the export is in {folder}"
        is_bad_name = isinstance(error, errors.HFValidationError)
        raise HubError(f"cannot push to `{name}`: {reason}", hint, is_bad_name) from error
    return str(url)


def _earlier_export(repository: str, folder: Path) -> set[str]:
    """Its files in the repository. Refuses if uploading `folder` would replace any other."""
    there = set(huggingface_hub.list_repo_files(repository))
    ours: set[str] = set()
    if RECORD in there:
        record = json.loads(Path(huggingface_hub.hf_hub_download(repository, RECORD)).read_bytes())
        ours = {RECORD, *record.get("exported", [])} & there
    if others := sorted((there - ours) & {path.name for path in folder.iterdir()}):
        cause = f"`{repository}` has files that are of no earlier export: {', '.join(others)}"
        raise HubError(cause, f"delete them, or name another; the export is in {folder}", True)
    return ours


def _explain(name: str, error: Exception) -> HubError:
    cause = error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        hint = "write a hub id as owner/name; relative paths start at the working directory"
        return HubError(f"the model `{name}` is neither a folder nor a hub id", hint, True)
    if status in (401, 403, 404):
        hint = "check the name and `model.revision`; for a private or gated model, set HF_TOKEN"
        message = f"the model `{name}` is not a folder, and the hub has none for you ({status})"
        return HubError(message, hint, True)
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    hint = "check the network, HF_ENDPOINT and free disk space, or name a folder with the model"
    return HubError(f"cannot download `{name}` from the model hub: {reason}", hint, False)

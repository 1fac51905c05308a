"""Downloads models from the Hugging Face hub, and uploads exports to it.

This goes through `huggingface_hub`, so the user's cache, token and mirror settings all apply.
"""

import contextlib
import glob
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# A server or an export needs these files beside the weights, if the model has them.
PROCESSOR_FILES = [
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
# Either of the first two may hold the chat template, and the third lists the stop tokens.
CHAT_FORMAT_FILES = ["tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
PARALLEL_DOWNLOADS = 8
# The file in which an export lists the files that it wrote.
EXPORT_RECORD = "arc_train.json"


class HubError(Exception):
    """A failed download or upload.

    The arguments are the cause, a hint, and whether the user's input is at fault.
    """


def download(name: str, weights: bool, revision: str | None = None) -> Path:
    """Downloads a model's config and tokenizer, and its weights too if `weights` is true.

    Returns the snapshot's folder in the cache, which is named after its commit.
    """
    if not weights or not sys.stderr.isatty():
        disable_progress_bars()
    else:
        enable_progress_bars()
    try:
        return _download_snapshot(name, weights, revision)
    # The client lets the errors of its HTTP library through, and has changed that library before.
    except Exception as error:
        raise _download_error(name, error) from error


def _download_snapshot(name: str, weights: bool, revision: str | None) -> Path:
    """Downloads file by file, as transformers does, since not every mirror can list a commit."""
    folder = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent

    def fetch(file: str, offline: bool = False) -> None:
        huggingface_hub.hf_hub_download(name, file, revision=folder.name, local_files_only=offline)

    def fetch_optional(files: list[str]) -> None:
        missing = [file for file in files if not (folder / file).exists()]
        # Without a network, the client would retry each missing file for over 20 seconds.
        offline = bool(missing) and not _is_hub_reachable(name)
        for file in missing:
            with contextlib.suppress(errors.EntryNotFoundError):
                fetch(file, offline)

    fetch("tokenizer.json")
    fetch_optional(CHAT_FORMAT_FILES)
    if not weights:
        return folder

    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as threads:
        list(threads.map(fetch, _weight_files(name, folder)))
    fetch_optional(PROCESSOR_FILES)
    return folder


def _is_hub_reachable(name: str) -> bool:
    """Any HTTP response counts, even an error status."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except Exception as error:
        return isinstance(error, errors.HfHubHTTPError)
    return True


def _weight_files(name: str, snapshot: Path) -> set[str]:
    """The names of the model's shards, or of its single weights file."""
    if (snapshot / WEIGHTS_FILE).exists():
        return {WEIGHTS_FILE}
    try:
        index = huggingface_hub.hf_hub_download(name, SHARD_INDEX, revision=snapshot.name)
    except errors.EntryNotFoundError:
        return {WEIGHTS_FILE}
    return set(json.loads(Path(index).read_bytes())["weight_map"].values())


def missing_bytes(name: str, snapshot: str | Path) -> int:
    """The size of the weights that the snapshot lacks. Fails if the hub cannot serve them."""
    folder = Path(snapshot)
    try:
        missing = [file for file in _weight_files(name, folder) if not (folder / file).exists()]
        urls = [huggingface_hub.hf_hub_url(name, file, revision=folder.name) for file in missing]
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)
    except Exception as error:
        raise _download_error(name, error) from error


def upload(folder: Path, name: str, public: bool) -> str:
    """Uploads an export to the repository `name`, and returns the repository's URL.

    Only files that an earlier export wrote are replaced or deleted.
    """
    try:
        url = huggingface_hub.create_repo(name, private=not public, exist_ok=True)
        if not public and not huggingface_hub.model_info(url.repo_id).private:
            hint = f"add --public to publish it, or name another; the export is in {folder}"
            raise HubError(f"`{name}` is a public repository", hint, True)

        # An earlier export may have had other shards, or been an adapter and not a merged model.
        stale = [glob.escape(file) for file in _files_of_earlier_export(url.repo_id, folder)]
        huggingface_hub.upload_folder(
            repo_id=url.repo_id, folder_path=folder, delete_patterns=stale or None
        )
    except HubError:
        raise
    except Exception as error:
        reason = _first_line(error)
        hint = f"check the name, and that HF_TOKEN may write; the export is in {folder}"
        is_bad_name = isinstance(error, errors.HFValidationError)
        raise HubError(f"cannot push to `{name}`: {reason}", hint, is_bad_name) from error
    return str(url)


def _files_of_earlier_export(repository: str, folder: Path) -> set[str]:
    """The files in the repository that an earlier export wrote.

    Raises `HubError` if uploading `folder` would overwrite any other file.
    """
    remote_files = set(huggingface_hub.list_repo_files(repository))
    exported: set[str] = set()
    if EXPORT_RECORD in remote_files:
        record_path = Path(huggingface_hub.hf_hub_download(repository, EXPORT_RECORD))
        record = json.loads(record_path.read_bytes())
        exported = {EXPORT_RECORD, *record.get("exported", [])} & remote_files

    local_files = {path.name for path in folder.iterdir()}
    conflicts = sorted((remote_files - exported) & local_files)
    if conflicts:
        cause = f"`{repository}` has files that no earlier export wrote: {', '.join(conflicts)}"
        hint = f"delete them, or name another repository; the export is in {folder}"
        raise HubError(cause, hint, True)
    return exported


def _download_error(name: str, error: Exception) -> HubError:
    cause = error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)

    if isinstance(error, errors.HFValidationError):
        hint = "write a hub id as owner/name; relative paths start at the working directory"
        return HubError(f"the model `{name}` is neither a folder nor a hub id", hint, True)

    if status in (401, 403, 404):
        hint = "check the name and `model.revision`; for a private or gated model, set HF_TOKEN"
        message = f"the model `{name}` is not a folder, and the hub does not serve it ({status})"
        return HubError(message, hint, True)

    reason = _first_line(cause)
    hint = "check the network, HF_ENDPOINT and free disk space, or name a folder with the model"
    return HubError(f"cannot download `{name}` from the model hub: {reason}", hint, False)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

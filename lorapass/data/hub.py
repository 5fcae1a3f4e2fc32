"""Downloads the data files of one split of a hub dataset. No code from the hub is run."""

import functools
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from lorapass.data.options import DataOptions
from lorapass.data.splits import choose_files
from lorapass.errors import DataError

_HUB_ANSWER_SECONDS = 5


# Cached, so that checking and tokenizing read the same revision.
@functools.cache
def download_split(name: str, options: DataOptions) -> list[Path]:
    absent = f"{name}: no such file or folder, and"
    try:
        info = huggingface_hub.dataset_info(name, timeout=_HUB_ANSWER_SECONDS)

        def fetch(file: str) -> Path:
            return Path(
                huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=info.sha)
            )

        names = [file.rfilename for file in info.siblings or ()]
        return [fetch(file) for file in choose_files(name, names, fetch, options)]
    except DataError:
        raise
    except hub_errors.GatedRepoError:
        raise DataError(
            f"the dataset {name} is gated: ask for access on its hub page, then run `hf auth login`"
        ) from None
    except hub_errors.RepositoryNotFoundError:
        raise DataError(
            f"{absent} the hub has no such dataset. For a private one, run `hf auth login`"
        ) from None
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(
            f"{absent} the hub did not deliver a dataset of that name ({cause}). To work offline, "
            f"give the folder from `hf download {name} --repo-type dataset --local-dir DIR`"
        ) from None

"""Follows paths to another sandbox, where the writable folders may lie elsewhere."""

from .....wire.messages import GuestConfig
from .constructors import PickledCall, constructor, current_load


def place_of(path: str, config: GuestConfig) -> tuple[int, bytes] | None:
    """Returns the number of the writable folder that the path starts with, and the rest of the path."""
    for number, folder in enumerate(config.writable):
        if f"{path}/".startswith(f"{folder}/"):
            return number, path[len(folder) :].encode(errors="surrogatepass")
    return None


def portable_path(path: str, config: GuestConfig) -> object:
    """Returns what stands for a path that no variable shows, and whose change therefore needs no note."""
    return PickledCall(place_in, *place) if (place := place_of(path, config)) else path


def folder_here(number: int) -> str:
    folders = current_load().folders
    return folders[min(number, len(folders) - 1)]


@constructor
def place_in(number: int, rest: bytes) -> str:
    return folder_here(number) + rest.decode(errors="surrogatepass")


@constructor
def path_in(number: int, rest: bytes, old_folder: bytes) -> str:
    if (folder := folder_here(number)) != old_folder.decode():
        current_load().moved[old_folder.decode()] = folder
    return place_in(number, rest)

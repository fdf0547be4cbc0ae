"""Removes a folder that a snippet has shaped."""

import os
import stat


def remove_tree(path: str, parent: int | None = None) -> None:
    """Removes a folder of any depth, even with closed folders in it. Nothing else may be running."""
    os.chmod(path, 0o700, dir_fd=parent)
    top = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        while names := os.listdir(top):
            for name in names:
                if not stat.S_ISDIR(os.lstat(name, dir_fd=top).st_mode):
                    os.unlink(name, dir_fd=top)
                    continue
                os.chmod(name, 0o700, dir_fd=top)
                inner = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=top)
                for child in os.listdir(inner):  # lifted to the top, so that depth never matters
                    if stat.S_ISDIR(os.lstat(child, dir_fd=inner).st_mode):
                        os.chmod(child, 0o700, dir_fd=inner)
                    os.rename(child, os.urandom(12).hex(), src_dir_fd=inner, dst_dir_fd=top)
                os.close(inner)
                os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(path, dir_fd=parent)

"""Makes one conversation of a store a copy of another."""

import shutil

from .. import atomic
from . import layout
from .conversation import StoredConversation


def copy_conversation(source: StoredConversation, target: StoredConversation, record: bytes) -> None:
    """Gives the target all of the source's states and this record, in place of what it has.

    Call it with both locks. The two then share their blocks. The target appears whole or not at all.

    Raises:
        StoreFull, SaveFailed: there is no copy.
    """
    store = source.store
    copy = source.folder / "copy"  # where a kill's leftover is overwritten or deleted
    try:
        with store.lock.held():
            store.reserve(len(record))
            shutil.rmtree(copy, ignore_errors=True)
            try:
                copy.mkdir(0o700)
                (copy / "states").mkdir(0o700)
                for path in source.folder / "head", *layout.named(source.folder / "states"):
                    # With its time, by which a full store drops the oldest.
                    shutil.copy2(path, copy / path.relative_to(source.folder))
                atomic.write(copy / "record", record)
                shutil.rmtree(target.folder, ignore_errors=True)
                copy.rename(target.folder)
            finally:
                shutil.rmtree(copy, ignore_errors=True)
    except OSError as error:
        raise store.refusal(error) from None

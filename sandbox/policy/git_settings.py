"""The settings of git that a sandbox gets: those that say how to read a repository, and start no program.

The host writes them into a configuration of its own making. A snippet can change that, so the script that
starts git takes only these from it again.
"""

_BOOLEAN = "true|false|yes|no|on|off|0|1"
# Each with all the values that it may have, so that none can carry a secret.
PASSED = {
    "core.autocrlf": f"{_BOOLEAN}|input",
    "core.checkstat": "default|minimal",
    "core.eol": "lf|crlf|native",
    "core.filemode": _BOOLEAN,
    "core.ignorecase": _BOOLEAN,
    "core.repositoryformatversion": "0|1",
    "core.safecrlf": f"{_BOOLEAN}|warn",
    "core.sparsecheckout": _BOOLEAN,
    "core.sparsecheckoutcone": _BOOLEAN,
    "core.symlinks": _BOOLEAN,
    "core.trustctime": _BOOLEAN,
    "extensions.objectformat": "sha1|sha256",
    "extensions.refstorage": "files|reftable",
    "index.sparse": _BOOLEAN,
    "status.showuntrackedfiles": f"{_BOOLEAN}|normal|all",
}
# Keys of our own, for the text of the user's lists of patterns, and for each path that is not as on the host.
IGNORE = "sandcell.ignore"
ATTRIBUTES = "sandcell.attributes"
PASSED_OVER = "sandcell.passover"
SHARED_COMMIT = "sandcell.commit"  # what HEAD was when a copy was made, or "none" before the first commit
FILTER_NAME = "[A-Za-z0-9_-]+"
# Runs in place of every clean filter, such as that of LFS. A file gives what the index holds of it if it has
# the time and size that the index notes, or the hash that an LFS pointer there names. Any other gives itself.
_STAND_IN = r"""
file=$1
set -- $(git --literal-pathspecs ls-files --debug -- "$file" | tail -n 5)
(($# == 16)) || exec cat
printf -v noted "%d.%09d %d" "${4%:*}" "${4#*:}" "${14}"
read -r time size <<<"$(stat -c "%.9Y %s" -- "$file")"
if [[ $noted != "$time $((size % 2**32))" ]]; then
    hash=$(git cat-file blob ":0:$file" | head -c 1024 | grep -aoE "^oid sha256:[0-9a-f]{64}$")
    [[ $hash && ${hash#*:} == "$(sha256sum <"$file" | head -c 64)" ]] || exec cat
fi
exec git cat-file blob ":0:$file"
""".replace("%", "%%")
# In bash, since dash gives up a fork that a signal interrupts while the broker is counting it.
STAND_IN_FILTER = f"PATH=$PATH:/usr/local/bin:/usr/bin:/bin; exec bash -p -c '{_STAND_IN}' filter %f"


def quoted(value: str) -> str:
    """A value as a configuration file spells it."""
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\0", "") + '"'

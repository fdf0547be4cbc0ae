"""Which shell variables a checked script may set, and which may reach a program. Host and guest both ask.

A script's own variables get a prefix. So none means anything to bash, and none is in a program's environment.
"""

PREFIX = "v_"
_KINDS = ("ALL", "COLLATE", "CTYPE", "MESSAGES", "MONETARY", "NUMERIC", "TIME")
LOCALES = frozenset({"LANG", *(f"LC_{kind}" for kind in _KINDS)})
# These keep their names. Only the first two sets can be changed, and the second never leaves bash.
SETTINGS = LOCALES | {"TZ", "COLUMNS", "LINES", "NO_COLOR", "TIME_STYLE", "BLOCK_SIZE", "BC_LINE_LENGTH"}
SHELL_SETTINGS = frozenset({"IFS", "REPLY", "TIMEFORMAT"})
GIVEN = frozenset({"HOME", "PATH", "PWD", "TMPDIR", "USER", "WORKSPACE"})
# With a network, each of these names the file of certificates to trust.
CERTIFICATES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_BASHS_OWN = """BASH BASHPID BASH_REMATCH BASH_VERSINFO BASH_VERSION EPOCHREALTIME EPOCHSECONDS EUID GROUPS
    HOSTNAME HOSTTYPE LINENO MACHTYPE OLDPWD OSTYPE PIPESTATUS PPID RANDOM SECONDS SHELL SHLVL SRANDOM UID"""
FIXED = GIVEN.union(_BASHS_OWN.split())


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier()


def in_bash(name: str) -> str:
    """Returns the name that a script's variable has in bash."""
    return name if name in SETTINGS or name in SHELL_SETTINGS or name in FIXED else PREFIX + name


def may_hold(name: str, value: str) -> bool:
    """Whether a setting may have this value.

    A locale can be a file's path, or an encoding in which sed and awk read a checked script otherwise.
    """
    if name not in LOCALES or value in ("", "C", "POSIX", "en_US"):
        return True
    language, _, encoding = value.partition(".")
    return is_name(language) and encoding.lower() in ("utf-8", "utf8")

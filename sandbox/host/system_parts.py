"""Names the remedy when a failure's output shows that a system library or a program is not installed."""

import re

_LIBRARY = re.compile(r"\b(lib[\w+.-]{1,60}?)\.so((?:\.\d+)*): cannot open shared object file")
_PROGRAM = re.compile(
    r"\b(node|npm|make|g\+\+|gcc|cc)'?(?:: (?:command )?not found|(?: failed)?: No such file or directory)"
    r"|No such file or directory: '(?:[\w-]*-)?(g\+\+|gcc|cc)'|\b(Python\.h): No such file"
)
_COMPILER = "gcc g++ python3-dev"
# Debian's packages, where the name is not the library's with its version.
_PACKAGES = {"node": "nodejs npm", "npm": "nodejs npm", "make": "make", "libX11": "libx11-6"}
_PACKAGES |= dict.fromkeys(("libglib-2.0", "libgthread-2.0", "libgobject-2.0"), "libglib2.0-0")


def advice(output: str) -> str:
    """A hint, or nothing."""
    if library := _LIBRARY.search(output):
        name = library[1]
        version = library[2].lstrip(".").partition(".")[0]
        usual = f"{name}-{version}" if name[-1].isdigit() else f"{name}{version}"
        missing = f"The system library {name}.so{library[2]}"
        packages = _PACKAGES.get(name, usual.lower().replace("_", "-").rstrip("-"))
    elif program := _PROGRAM.search(output):
        missing = f"`{program[program.lastindex or 0]}`"
        packages = _PACKAGES.get(missing.strip("`"), _COMPILER)
    else:
        return ""
    return (
        f"{missing} is not installed. The user can add its Debian package, likely with `sandcell build --apt "
        f"{packages}`, or for a backend other than docker install it on the machine."
    )

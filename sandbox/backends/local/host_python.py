"""What the two backends that run the host's own Python have in common."""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence

from ...errors import CannotStart
from ...wire.messages import GuestConfig
from .. import zones
from ..jail import BOOT, PYTHON_OPTIONS, Spec

# -S, because .pth files lead to source trees that are not shared; the guest is told the package folders.
COMMAND = [sys.executable, *PYTHON_OPTIONS, "-S", "-c", BOOT]
PATH = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
# Not all of /usr or /etc: projects live in /usr/src, and passwords in /etc.
_SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/local/bin /usr/local/lib
    /usr/local/share/fonts /usr/share/awk /usr/share/file /usr/share/fontconfig /usr/share/fonts
    /usr/share/matplotlib /usr/share/misc /usr/share/poppler /usr/share/zoneinfo /etc/alternatives /etc/fonts
    /etc/ld.so.cache /etc/localtime /etc/magic /etc/matplotlibrc /etc/mime.types /etc/apache2/mime.types
    /etc/httpd/conf/mime.types /etc/os-release /usr/share/nodejs /usr/share/git-core/templates
"""


def site_packages() -> list[str]:
    names = ("site-packages", "dist-packages")
    return [path for path in sys.path if os.path.basename(path) in names and os.path.isdir(path)]


def add_packages(config: GuestConfig, spec: Spec, backend: str) -> list[str]:
    """Tells the guest where its packages are, and gives all that it must see. Raises SandboxError."""
    config.site_packages = site_packages()
    if not (wanted := spec.wanted):
        return visible_paths(config.site_packages)
    from ...packages import local, venvs

    library = local.library_for(wanted, local.host_target(config.site_packages, spec.builder_on(backend)))
    config.venv = str(local.venv_for(library, spec.python_environment, config.site_packages))
    config.added_packages = [f"{config.venv}/{venvs.OWN}", str(library)]
    # A compiler needs the headers, to build a package.
    headers = ["/usr/include", sysconfig.get_path("include")]
    return visible_paths([config.venv, str(library), *headers, *config.site_packages])


def environment(spec: Spec, temporary: str = "/tmp") -> dict[str, str]:
    variables = {**spec.environment(temporary), "PATH": PATH}
    if not os.path.exists(os.path.join(zones.SYSTEM_ZONES, variables["TZ"])):
        variables["TZ"] = zones.as_rule(variables["TZ"])
    return variables


@functools.cache
def _python_paths() -> list[str]:
    """The interpreter and its libraries. Not its prefix: a virtual environment may be a project's root."""
    paths = [os.path.join(sys.prefix, "pyvenv.cfg"), os.path.dirname(os.__file__)]
    paths += [sysconfig.get_config_var("DESTSHARED") or "", os.path.join(sys.base_prefix, "lib")]
    paths.append(os.path.join(sys.base_prefix, "share", "zoneinfo"))
    link = sys.executable
    while os.path.islink(link):
        paths.append(link)
        link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
    return [*paths, link, os.path.join(os.path.dirname(sys.executable), "python3"), os.path.realpath(link)]


def visible_paths(libraries: Sequence[str]) -> list[str]:
    """All of the host that a guest may read, with none that lies within another."""
    return _visible_from(os.getcwd(), tuple(libraries))


@functools.lru_cache(8)
def _visible_from(current: str, libraries: tuple[str, ...]) -> list[str]:
    paths = {path for path in (*_SYSTEM.split(), *_python_paths(), *libraries) if os.path.exists(path)}
    visible = sorted(path for path in paths if not any(path.startswith(f"{other}/") for other in paths))
    for path in visible:
        if f"{current}/".startswith(f"{os.path.realpath(path)}/"):
            raise CannotStart(
                f"The current folder lies in {path}, which the sandbox must be able to read. "
                "Start from another folder, or use the docker backend."
            )
    return visible

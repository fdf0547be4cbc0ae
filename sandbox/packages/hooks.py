"""Calls a package's build backend. This travels as source, and only ever runs in a throwaway sandbox."""

from typing import Any


def call_backend(
    folder: str, backend: str, backend_path: list[str], kind: str, known: list[str], variables: dict[str, str]
) -> dict[str, Any]:
    """Builds a wheel of this `kind`, "wheel" or "editable", from a folder or an archive in the workspace.

    The result has one of these:
        "log": the end of what a failed build printed.
        "requires": all that the backend asks for, if any of that is not `known`. Nothing is built then.
        "wheel": its path. With it come "made", a zip of the new files in the workspace, "is_editable",
            and "python", the version that built it.
    """
    import json
    import os
    import subprocess
    import sys
    import tarfile
    import tempfile
    import zipfile

    program = """if True:
        import functools, importlib, json, os, sys
        name, path, kind, known, out = json.loads(sys.argv.pop())
        sys.path[:0] = map(os.path.abspath, path)
        module, _, inner = name.partition(":")
        backend = functools.reduce(getattr, filter(None, inner.split(".")), importlib.import_module(module))
        kind = kind if hasattr(backend, f"build_{kind}") else "wheel"
        requires = list(getattr(backend, f"get_requires_for_build_{kind}", list)())
        if set(requires) <= set(known):
            result = {"wheel": getattr(backend, f"build_{kind}")(out), "is_editable": kind == "editable"}
        else:
            result = {"requires": requires}
        with open(f"{out}/result.json", "w") as file:
            json.dump(result, file)
    """

    def files() -> set[str]:
        return {os.path.join(at, name)[2:] for at, _, names in os.walk(".") for name in names}

    if os.path.isfile(archive := folder):
        folder = "unpacked"
        with zipfile.ZipFile(archive) if zipfile.is_zipfile(archive) else tarfile.open(archive) as opened:
            opened.extractall(folder)
        if len(tops := os.listdir(folder)) == 1 and os.path.isdir(f"{folder}/{tops[0]}"):
            folder += f"/{tops[0]}"
    before = files()
    scratch = tempfile.mkdtemp()
    with open(f"{scratch}/log", "w+b") as log:
        request = json.dumps([backend, backend_path, kind, known, scratch])
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        command = ["python3", "-P", "-c", program, request]
        if subprocess.run(command, cwd=folder, env=os.environ | variables, **streams).returncode:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            return {"log": log.read().decode(errors="replace")}
    with open(f"{scratch}/result.json") as file:
        result: dict[str, Any] = json.load(file)
    if "wheel" in result:
        result["python"] = "{}.{}.{}".format(*sys.version_info)
        made = sorted(files() - before) if kind == "editable" else []
        out = os.path.basename(tempfile.mkdtemp(dir="."))
        with open(f"{scratch}/{result['wheel']}", "rb") as wheel:
            result["wheel"] = f"{out}/{result['wheel']}"
            result["made"] = f"{out}/made.zip"
            with open(result["wheel"], "wb") as copy:
                copy.writelines(wheel)
        with zipfile.ZipFile(result["made"], "w", strict_timestamps=False) as packed:
            for path in filter(os.path.isfile, made):
                steps = path.split("/")[:-1]
                if not any(s in ("build", "target", "__pycache__") or "." in s for s in steps):
                    packed.write(path)
    return result

"""All that a sandbox has of /dev."""

NODES = [f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom")]
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}

"""The docker backend: a hardened container on Docker or Podman."""

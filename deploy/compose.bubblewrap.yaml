# Lets the server use bubblewrap, and so --mount and --net. Give it after compose.yaml.
# It adds no capability, but takes Docker's own filters off the server. Each sandbox still has Sandcell's.
services:
  server:
    security_opt:
      - seccomp=unconfined  # to make namespaces
      - apparmor=unconfined  # to mount in them
      - systempaths=unconfined  # to mount a /proc there

# `sandcell serve` in a container, on this machine's loopback. docs/guides/deploying.md says how to use it.
name: sandcell

services:
  server:
    image: sandcell-server
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # The port is published on loopback alone. For other machines, put a proxy with TLS in front of it,
    # and add --allow-host with the proxy's name.
    command: [--behind-proxy, --tokens, /etc/sandcell/tokens, --audit, /var/lib/sandcell/audit.jsonl]
    ports: ["127.0.0.1:8765:8765"]
    volumes:
      # The folder and not the file, as a mounted file does not follow an editor's rename.
      - ${SANDCELL_CONFIG:-/etc/sandcell}:/etc/sandcell:ro
      - state:/var/lib/sandcell
    # Workspaces are here, and count as memory. A project's programs need `exec`.
    tmpfs: ["/tmp:exec,mode=1777"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    # For all sessions together. Each session's own limits are flags of the server.
    mem_limit: ${SANDCELL_MEMORY:-8g}
    pids_limit: 16384
    ulimits:
      nofile: 16384
    restart: unless-stopped
    stop_grace_period: 5m  # in which every session is saved
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8765); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
      interval: 10s
      start_period: 1m

volumes:
  state:

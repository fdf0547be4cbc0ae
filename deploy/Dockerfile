# The image of `sandcell serve`. It adds the server to the sandbox image, whose programs, fonts and
# libraries the sandboxes use. Build both from the top of the repository:
#
#   docker build -t sandcell-sandbox - < Dockerfile.sandbox      # or: sandcell build
#   docker build -t sandcell-server -f deploy/Dockerfile .
ARG BASE_IMAGE=sandcell-sandbox
FROM ${BASE_IMAGE}
USER 0:0

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && /usr/sbin/useradd --uid 10001 --user-group --create-home --home-dir /var/lib/sandcell sandcell \
    && chmod 700 /var/lib/sandcell

# The dependencies come first, so that a change to the source does not fetch them again.
COPY pyproject.toml /opt/sandcell/
RUN pip install --no-cache-dir uv \
    && uv pip install --no-cache --system-certs --python /opt/venv -r /opt/sandcell/pyproject.toml --extra serve

# The root is read-only at run time, so the import compiles what the server needs now.
COPY . /opt/sandcell/
RUN uv pip install --no-cache --system-certs --python /opt/venv --no-deps /opt/sandcell \
    && rm -r /opt/sandcell \
    && python -c 'import sandbox.agent.cli.serve, sandbox.server.http.api, sandbox.server.listening'

USER 10001:10001
WORKDIR /var/lib/sandcell
VOLUME /var/lib/sandcell
EXPOSE 8765
# Add --tls-cert and --tls-key, or --behind-proxy. With neither, the server refuses to start.
ENTRYPOINT ["sandcell", "serve", "--host", "0.0.0.0", "--store", "/var/lib/sandcell/store"]

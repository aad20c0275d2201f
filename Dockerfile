FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/dd-harness \
 && python -m pip --python /opt/dd-harness/bin/python install --no-cache-dir \
        -c constraints.txt '.[postgres,telemetry]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/dd-harness /opt/dd-harness
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /var/lib/dd-harness dd-harness \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/dd-harness /var/lib/dd-harness/keys
# The image holds no deployment: mount one on /etc/dd-harness.
ENV PATH=/opt/dd-harness/bin:$PATH \
    DD_CONFIG=/etc/dd-harness/harness.yaml \
    DD_RUNS_DIR=/var/lib/dd-harness/runs \
    DD_PROJECTS_DIR=/var/lib/dd-harness/projects
USER 10001:10001
WORKDIR /var/lib/dd-harness
EXPOSE 8100
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD ["python", "-Ic", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8100); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
# It does not start without DD_OIDC_ISSUER or DD_TRUSTED_NETWORK=true. With DD_DATABASE_URL it also
# needs DD_KEYS_DIR=/var/lib/dd-harness/keys, on a volume that all replicas share.
ENTRYPOINT ["dd-harness"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8100", "--workbench"]

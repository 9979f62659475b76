# From the root of the repository: docker build --file pipelines/kubernetes/Dockerfile --tag daskforest:local .
FROM python:3.11-slim AS build
COPY pyproject.toml README.md /source/
COPY daskforest /source/daskforest
# A read-only container cannot save bytecode, and imports are several times slower without it.
RUN python -m venv /opt/daskforest \
    && /opt/daskforest/bin/pip install --no-cache-dir --compile "/source[s3,delta,report,export,skops]"

FROM python:3.11-slim
# The base image ships the standard library without bytecode.
RUN python -m compileall -q -x '/(test|tests|site-packages)/' /usr/local/lib/python3.11
COPY --from=build /opt/daskforest /opt/daskforest
ENV PATH=/opt/daskforest/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
# A numeric ID, because Kubernetes cannot verify runAsNonRoot for a user name.
USER 65532:65532
WORKDIR /tmp
ENTRYPOINT ["daskforest"]
CMD ["--help"]

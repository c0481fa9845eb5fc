# docs/operating-a-server.md#docker says how to build and run this.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source && cp /source/requirements/run.lock /wheel

FROM ${BASE}
# cpu, cuda, cuda12 or tpu. The accelerators' libraries come from pip, so the base is the same for all.
ARG ACCELERATOR=cpu

# The CPU kernels are compiled at the first start, for the processor that runs them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=from=wheel,source=/wheel,target=/wheel \
    case "${ACCELERATOR}" in \
        cpu) extras=serve ;; \
        cuda | cuda12 | tpu) extras="serve,${ACCELERATOR}" ;; \
        *) echo "ACCELERATOR must be cpu, cuda, cuda12 or tpu" >&2; exit 2 ;; \
    esac \
    && pip install --no-cache-dir --constraint /wheel/run.lock "$(echo /wheel/*.whl)[${extras}]"

# The group 0 can write the caches too, for platforms that pick a user of their own.
RUN useradd --uid 10001 --gid 0 --create-home forest \
    && install --directory --owner 10001 --group 0 --mode 775 /cache
USER 10001
WORKDIR /home/forest
ENV HF_HOME=/cache/huggingface \
    FOREST_JAX_CACHE=/cache/forest-jax \
    PYTHONUNBUFFERED=1
VOLUME /cache

EXPOSE 8000
# It asks whether the server is ready. A first start downloads and compiles, and failures do not count meanwhile.
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["forest-jax", "serve", "--host", "0.0.0.0"]
CMD ["--config", "quickstart"]

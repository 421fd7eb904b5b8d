# docs/serving.md says how to build and run this. The host needs a CUDA 13 driver, since pip fetches that nvcc.
FROM python:3.12-bookworm AS build
ARG NYBBLE_ARCHS=all
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
RUN useradd --create-home nybble && install --directory --owner nybble /models
USER nybble
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["nybble", "serve", "--host", "0.0.0.0"]

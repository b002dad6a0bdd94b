# docker build --target cuda --tag benthic:0.1.0-cuda .
# docker build --target cpu --tag benthic:0.1.0-cpu .
#
# The entry point, the user, the port and /data are those of TGI's image.

FROM rust:1-slim-bookworm AS rust

FROM python:3.11-slim-bookworm AS python

# uv can select torch's CPU build with a flag. It lives in its own environment, which the final images do not copy.
FROM python AS installer
RUN python -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir 'uv>=0.9'
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON=/opt/benthic/bin/python
RUN python -m venv --without-pip /opt/benthic
WORKDIR /src
COPY pyproject.toml requirements.lock ./

# The dependencies have stages of their own, so that a change of code leaves their gigabytes cached.
# The lock file is applied as constraints: it fixes every version, but the CPU build of torch pulls in no CUDA package.
FROM installer AS cpu-dependencies
RUN /opt/uv/bin/uv pip install --torch-backend cpu --requirements pyproject.toml --constraints requirements.lock

# torch's default build for Linux brings CUDA, NCCL and Triton with it.
FROM installer AS cuda-dependencies
RUN /opt/uv/bin/uv pip install --requirements pyproject.toml --constraints requirements.lock

FROM installer AS package
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
COPY Cargo.toml Cargo.lock LICENSE MANIFEST.in README.md setup.py ./
COPY proto proto
COPY kernels kernels
COPY router router
COPY server server
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    /opt/uv/bin/uv pip install --no-deps .

FROM python AS runtime
# Health checks written for TGI's image call curl.
RUN apt-get update && apt-get install --yes --no-install-recommends curl && rm -rf /var/lib/apt/lists/*
# /data is writable by all, so that any user id can download a model when no volume is mounted there.
RUN mkdir --mode=1777 /data
COPY deploy/tgi-entrypoint.sh /tgi-entrypoint.sh
# The server listens on all interfaces, because a published port cannot reach a container's loopback.
ENV HF_HOME=/data PORT=80 BENTHIC_DEFAULT_HOSTNAME=0.0.0.0 PATH=/opt/benthic/bin:$PATH
EXPOSE 80
ENTRYPOINT ["/tgi-entrypoint.sh"]

FROM runtime AS cpu
# A GPU node's runtime may show its GPUs to every container, but the CPU build of torch cannot use them.
ENV BENTHIC_DEVICE=cpu
COPY --from=cpu-dependencies /opt/benthic /opt/benthic
COPY --from=package /opt/benthic /opt/benthic

FROM runtime AS cuda
# Triton compiles its driver stub at run time. The verbs providers are for NCCL over InfiniBand and RoCE.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver under /usr/local/nvidia, and leave it to the image to look there.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY --from=cuda-dependencies /opt/benthic /opt/benthic
COPY --from=package /opt/benthic /opt/benthic

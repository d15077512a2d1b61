# From the repository's root:
#   docker build -f deploy/Dockerfile -t baton:0.1.0 .
#   docker build -f deploy/Dockerfile -t baton:0.1.0-cuda --target cuda .
# To package a binary that was built outside, give its folder as the context:
#   docker build -f deploy/Dockerfile -t baton:0.1.0 --build-arg BINARY=prebuilt target/release

# The stage that gives /baton: compiled or prebuilt.
ARG BINARY=compiled

FROM rust:1.95-bookworm AS compiled
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin baton && cp target/release/baton /baton

FROM scratch AS prebuilt
COPY baton /baton

FROM ${BINARY} AS binary

# NVIDIA's own wheels hold just the libraries that Baton loads. The node gives the driver.
FROM python:3.13-slim-bookworm AS cuda-libraries
RUN pip install --no-cache-dir --no-deps --target /wheels \
        nvidia-cuda-nvrtc==13.0.88 nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9 \
    && mkdir -p /cuda/lib /cuda/licenses \
    && cd /wheels/nvidia \
    && mv cu13/lib/libnvrtc.so.* cu13/lib/libnvrtc-builtins.so.* cu13/lib/libcublasLt.so.* nccl/lib/libnccl.so.* /cuda/lib \
    && mv /wheels/*.dist-info /cuda/licenses

FROM debian:bookworm-slim AS base
RUN if [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then \
        apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*; \
    fi \
    && install -d -o 65532 -g 65532 /var/cache/baton
# Models and compiled kernels go here. Nothing else is written, so the root file system may be read-only.
ENV HOME=/var/cache/baton XDG_CACHE_HOME=/var/cache/baton
USER 65532:65532
EXPOSE 50051 8000
ENTRYPOINT ["baton"]
CMD ["serve", "--listen", "[::]:50051", "--http-listen", "[::]:8000"]

FROM base AS cuda
COPY --from=cuda-libraries /cuda /opt/cuda
ENV LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0"
COPY --from=binary /baton /usr/local/bin/baton

FROM base AS cpu
COPY --from=binary /baton /usr/local/bin/baton

# Build from the repository's root:  docker build -f docker/Dockerfile -t rdmux .
#
# The bases can be any two images of one Debian or Ubuntu release, the first with Rust. Debian 13 has
# rdma-core 56.1. Broadcom's Thor 2 needs 50 or later, and Debian 12 has 44.
ARG BUILD_IMAGE=rust:1-slim-trixie
ARG RUN_IMAGE=debian:trixie-slim

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
        gcc libc6-dev pkg-config libclang-dev libibverbs-dev librdmacm-dev
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p rdmux

FROM ${RUN_IMAGE}
# A named volume that is mounted on /run/rdmux takes this folder's owner.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin rdmux \
    && install -d -o rdmux -g rdmux /run/rdmux
COPY --from=build /source/target/release/rdmux /usr/local/bin/rdmux
RUN rdmux run --save-library /usr/local/lib/librdmux_preload.so
COPY LICENSE /usr/share/doc/rdmux/LICENSE
USER 10001:10001
ENTRYPOINT ["/usr/local/bin/rdmux"]
CMD ["--help"]

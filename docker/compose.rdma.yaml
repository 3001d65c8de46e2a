# The proxy on a host with an RDMA card. Clients on that host then use 127.0.0.1:6379.
#
#   SERVER=192.0.2.1 docker compose -f docker/compose.rdma.yaml run --rm proxy doctor
#   SERVER=192.0.2.1 docker compose -f docker/compose.rdma.yaml up --detach
name: rdmux

services:
  proxy:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: ["proxy"]
    environment:
      RDMUX_UPSTREAM: rdma://${SERVER:?set SERVER to the server's address on the RDMA network}
      RDMUX_METRICS: 127.0.0.1:8379
    # rdma_cm finds the card by the address of its interface, which a bridged container does not have.
    network_mode: host
    devices: ["/dev/infiniband:/dev/infiniband"]
    # An ordinary user's rings count against this, and the default fits few.
    ulimits:
      memlock: -1
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

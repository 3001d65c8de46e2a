# Redis behind the gateway and the proxy, over shared memory. It needs no RDMA hardware.
#
#   docker compose -f docker/compose.demo.yaml up --build
#   redis-cli -p 6380 PING
name: rdmux-demo

x-rdmux: &rdmux
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  cap_drop: [ALL]
  volumes: ["ring:/run/rdmux"]

services:
  redis:
    image: redis:7
    command: ["redis-server", "--save", "", "--protected-mode", "no"]

  gateway:
    <<: *rdmux
    command: ["gateway", "--listen", "shm:///run/rdmux/ring", "--upstream", "tcp://redis:6379"]
    depends_on: [redis]

  proxy:
    <<: *rdmux
    command: ["proxy", "--listen", "tcp://0.0.0.0:6379", "--upstream", "shm:///run/rdmux/ring"]
    environment:
      # This Redis has no password, and the host's clients seem remote. The ports are on loopback only.
      RDMUX_ALLOW: 0.0.0.0/0
      RDMUX_METRICS: 0.0.0.0:8379
    ports: ["127.0.0.1:6380:6379", "127.0.0.1:8379:8379"]
    depends_on: [gateway]

volumes:
  ring:

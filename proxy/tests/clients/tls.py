"""redis-py over TLS. Arguments: the port, the authority, and the client's certificate and key."""

import sys

import redis

port, ca, certificate, key = sys.argv[1:]
client = redis.Redis.from_url(
    f"rediss://localhost:{port}",
    ssl_ca_certs=ca,
    ssl_certfile=certificate,
    ssl_keyfile=key,
)
value = bytes(range(256)) * 12_000
assert client.set("large", value) and client.get("large") == value
pipeline = client.pipeline()
for _ in range(500):
    pipeline.incr("n")
assert pipeline.execute() == list(range(1, 501))
with client.pubsub() as subscriber:
    subscriber.subscribe("news")
    assert subscriber.get_message(timeout=60)["type"] == "subscribe"
    assert client.publish("news", value) == 1
    assert subscriber.get_message(timeout=60)["data"] == value
print("done")

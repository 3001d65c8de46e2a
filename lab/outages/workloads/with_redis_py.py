"""redis-py. Every other job is a transaction."""

from workload import connect, produce


def open_lane():
    client = connect()

    def send(job, padding):
        if job % 2:
            client.pipeline().set("padding", padding).rpush("done", job).execute()
        else:
            client.set("padding", padding)
            client.rpush("done", job)

    return send


produce(open_lane)

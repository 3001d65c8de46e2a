"""Celery's producer and worker, with Redis as the broker."""

import sys

from celery import Celery
from kombu.exceptions import OperationalError
from workload import TARGET, do_job, produce

app = Celery()
if "sentinels" in TARGET:
    urls = (f"sentinel://127.0.0.1:{port}" for port in TARGET["sentinels"])
    app.conf.broker_url = ";".join(urls)
    app.conf.broker_transport_options = {"master_name": TARGET["service"]}
else:
    login = f"{TARGET['username']}:{TARGET['password']}@" if TARGET["password"] else ""
    app.conf.broker_url = f"redis://{login}127.0.0.1:{TARGET['port']}"
task = app.task(do_job, name="job")


def open_lane():
    producer = app.amqp.Producer(app.connection_for_write())

    def send(job, padding):
        try:
            task.apply_async([job, padding], producer=producer)
        except OperationalError as error:
            # Kombu gives this one type to error replies and to connection failures alike.
            raise (error.__cause__ or error) from None

    return send


if sys.argv[1] == "work":
    app.worker_main(["worker", "--concurrency=1", "--loglevel=warning"])
else:
    produce(open_lane)

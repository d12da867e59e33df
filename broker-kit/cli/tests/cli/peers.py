"""The Python side of the tests: a rabbitkit service, and pika with every header type."""

import os
import sys
from datetime import datetime
from decimal import Decimal
from typing import Any

import pika

# rabbitkit does not decode the virtual host, which is the default one anyway.
URL = os.environ["AMQP_URL"].removesuffix("/%2f")

# Every type that pika can write.
HEADERS: dict[str, Any] = {
    "array": [1, "two", [False]],
    "bool": True,
    "bytes": b"\x00\xff",
    "decimal": Decimal("-12.34"),
    "i32": -70000,
    "i64": 2**40,
    "string": "grüße",
    "table": {"inner": {"n": 1}},
    "timestamp": datetime(2024, 1, 2, 3, 4, 5),
    "void": None,
}

# The types that it can only read. It cuts floats to integers.
READ_ONLY: dict[str, Any] = {"f32": 2, "f64": -3, "i16": -300, "i8": 8, "u16": 60000, "u32": 4000000000, "u8": 100}

PROPERTIES: dict[str, Any] = {
    "app_id": "app",
    "content_encoding": "identity",
    "content_type": "application/x-test",
    "correlation_id": "cause",
    "delivery_mode": 2,
    "message_id": "every-type",
    "priority": 3,
    "reply_to": "replies",
    "timestamp": 1700000000,
    "type": "kind",
}

BODY = bytes(range(256))


def send(queue: str) -> None:
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("", queue, BODY, pika.BasicProperties(headers=HEADERS, **PROPERTIES), mandatory=True)


def receive(queue: str, writer: str) -> None:
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        _, properties, body = connection.channel().basic_get(queue, auto_ack=True)
    headers = {name: value for name, value in properties.headers.items() if not name.startswith("x-")}
    assert headers == (HEADERS if writer == "pika" else HEADERS | READ_ONLY), headers
    assert {name: getattr(properties, name) for name in PROPERTIES} == PROPERTIES, properties
    assert body == BODY, body


def serve(queue: str, queue_type: str) -> None:
    """A service whose handler always fails, and prints each message's body, attempt and first key."""
    from rabbitkit import ConnectionConfig, QueueType, RabbitConfig, RabbitMessage, RabbitQueue, RetryConfig
    from rabbitkit.sync.broker import SyncBroker

    broker = SyncBroker(RabbitConfig(connection=ConnectionConfig.from_url(URL)))

    @broker.subscriber(
        queue=RabbitQueue(name=queue, queue_type=QueueType(queue_type)),
        exchange=queue,
        routing_key="created",
        retry=RetryConfig(max_retries=3, delays=(1, 1, 1)),
    )
    def handle(message: RabbitMessage) -> None:
        attempt = message.headers.get("x-rabbitkit-retry-count", 0) + 1
        key = message.headers.get("x-rabbitkit-original-routing-key", message.routing_key)
        print("tried", message.body.decode(), int(attempt), key)
        raise TimeoutError("the warehouse is slow")

    broker.run()


if __name__ == "__main__":
    {"send": send, "receive": receive, "serve": serve}[sys.argv[1]](*sys.argv[2:])

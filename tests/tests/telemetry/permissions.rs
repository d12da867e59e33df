//! The least permissions that `docs/kubernetes.md` gives.

use broker_kit::{Broker, Exchange, Message, WorkerBuilder, millis};
use broker_kit_tests::launcher::Permissions;
use broker_kit_tests::{RabbitMq, eventually, unique};

use crate::support::fail_for_now;

const DECLARING: Permissions<'_> = Permissions {
    configure: r"^(inventory\..*|orders\.events)$",
    write: r"^inventory\..*$",
    read: r"^(inventory\..*|orders\.events)$",
};

const ATTACHING: Permissions<'_> = Permissions {
    configure: "^$",
    write: r"^inventory\.(reserve\.dlx|events)$",
    read: r"^inventory\.reserve(\.dlq)?$",
};

fn worker(broker: &Broker) -> WorkerBuilder {
    broker
        .worker("inventory.reserve")
        .bind(Exchange::topic("orders.events"), "#")
        .retry([millis(10)])
}

#[tokio::test]
async fn the_documented_permissions_carry_a_message_to_the_dlq() {
    let (rabbit, vhost) = (RabbitMq::shared(), unique("vhost"));
    rabbit.add_vhost(&vhost);
    let log_in = async |permissions| {
        let user = unique("user");
        rabbit.add_user(&user, "password");
        rabbit.set_permissions(&user, &vhost, permissions);
        Broker::connect(rabbit.url_for(&user, "password", &vhost)).await.unwrap()
    };
    let only_orders = r"^orders\.events$";
    let orders =
        log_in(Permissions { configure: only_orders, write: only_orders, read: "^$" }).await;
    let orders = orders.publisher(Exchange::topic("orders.events")).await.unwrap();

    let manual = include_str!("../../../docs/kubernetes.md");
    for permissions in [DECLARING, ATTACHING] {
        let Permissions { configure, write, read } = permissions;
        assert!(manual.contains(&format!("'{configure}' '{write}' '{read}'")));
        let broker = log_in(permissions).await;
        let (mut worker, mut events) =
            (worker(&broker), broker.publisher(Exchange::topic("inventory.events")));
        if configure == ATTACHING.configure {
            (worker, events) = (worker.attach(), events.attach());
        }
        let message = broker_kit::Outgoing::new("event").allow_unroutable();
        events.await.unwrap().publish("key", message).await.unwrap();

        let worker = worker.start(async |message: Message| fail_for_now(&message)).await.unwrap();
        orders.publish("key", "order").await.unwrap();
        eventually("it is retried and dead-lettered", async || {
            (worker.stats().retried, worker.stats().dead_lettered) == (1, 1)
        })
        .await;
        assert!(broker.shutdown().await.is_clean());
    }
}

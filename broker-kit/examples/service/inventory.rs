//! The service's own work. A set in memory stands in for its database.

use std::collections::HashSet;
use std::sync::Arc;

use broker_kit::{Context, Failure, Json, Outgoing, State};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: u64,
    pub article: String,
}

#[derive(Clone)]
pub struct Inventory {
    events: Arc<str>,
    reserved: Arc<Mutex<HashSet<u64>>>,
}

impl Inventory {
    pub fn new(events: &str) -> Self {
        Self { events: events.into(), reserved: Arc::default() }
    }
}

pub async fn reserve(
    Json(order): Json<Order>,
    State(inventory): State<Inventory>,
    context: Context,
) -> Result<(), Failure> {
    match &*order.article {
        "in stock" => {}
        "being restocked" if context.attempt() > 1 => {}
        "being restocked" => return Err(Failure::transient("none on the shelf yet")),
        unknown => return Err(Failure::permanent(format!("there is no article {unknown:?}"))),
    }
    // An order can arrive twice. It is reserved once, and its event has the same id each time.
    inventory.reserved.lock().await.insert(order.id);
    let id = format!("reserved-{}", order.id);
    let event = Outgoing::new(Json(order.id)).message_id(&id).allow_unroutable();
    Ok(context.publish(&inventory.events, "inventory.stock.reserved", event).await?)
}

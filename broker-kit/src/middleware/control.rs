//! What middleware knows of its worker, and can ask of it.

use std::sync::Arc;

/// Middleware's handle on the worker that it runs in. Clones share it.
#[derive(Debug, Clone)]
pub struct Control(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    queue: String,
}

impl Control {
    /// A handle that no worker listens to yet.
    pub(crate) fn new(queue: &str) -> Self {
        Self(Arc::new(Shared { queue: queue.to_owned() }))
    }

    /// The worker's queue; empty if the broker names it.
    pub fn queue(&self) -> &str {
        &self.0.queue
    }
}

//! Credentials that change.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::{BoxError, Credentials};

/// What a [credentials provider](crate::BrokerBuilder::credentials_provider) returns.
#[derive(Debug, Clone)]
pub struct Login {
    pub(super) credentials: Credentials,
    pub(super) valid_for: Option<Duration>,
}

impl Login {
    /// A user with a password or a token.
    pub fn new(user: impl Into<String>, secret: impl Into<String>) -> Self {
        Self { credentials: Credentials::plain(user, secret), valid_for: None }
    }

    /// Says when the secret expires. The provider is asked again after two thirds of that time,
    /// and the new secret is given to the live connection.
    #[must_use]
    pub fn valid_for(self, lifetime: Duration) -> Self {
        Self { valid_for: Some(lifetime), ..self }
    }
}

pub(crate) type Provider =
    Arc<dyn Fn() -> BoxFuture<'static, Result<Login, BoxError>> + Send + Sync>;

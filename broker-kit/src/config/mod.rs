//! Settings from the environment, and from any format that serde reads.
//!
//! Each group of settings is listed once, here. `source` feeds it text from either origin, and
//! `value` turns text into types, so both accept the same and complain alike.

mod source;
mod value;

use std::ffi::OsStr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::source::Group;
use self::value::{Ladder, Nodes, Period, Raw, Secret, Setting, Size};
use crate::{
    BoxError, Broker, BrokerBuilder, Compression, ConnectOptions, Credentials, Error, Login,
    Packing, WhenFull, WorkerBuilder,
};

macro_rules! groups {
    ($($(#[$doc:meta])* $group:ident { $($name:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        ///
        /// It is read from the environment or through serde, and `docs/configuration.md` describes
        /// each setting:
        $(#[doc = concat!("`", stringify!($name), "`")])*
        #[derive(Debug, Clone, Default)]
        pub struct $group {
            $(pub(crate) $name: Option<$type>,)*
        }

        impl $group {
            /// Reads each setting from the variable `<PREFIX>_<SETTING>`, unless that is unset or blank.
            pub fn from_env(prefix: &str) -> Result<Self, Error> {
                Self::default().with_env(prefix)
            }

            /// Lets the environment override these settings.
            pub fn with_env(self, prefix: &str) -> Result<Self, Error> {
                self.with_vars(prefix, std::env::vars_os())
            }

            /// Like [`with_env`](Self::with_env), with variables from elsewhere.
            pub fn with_vars(
                self,
                prefix: &str,
                variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
            ) -> Result<Self, Error> {
                source::read_variables(self, prefix, variables)
            }
        }

        impl Group for $group {
            const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn set(&mut self, name: &str, value: &Raw) -> Result<(), String> {
                $(if name == stringify!($name) {
                    self.$name = Some(Setting::parse(value)?);
                })*
                Ok(())
            }
        }

        impl<'de> serde::Deserialize<'de> for $group {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                source::deserialize(input)
            }
        }
    )*};
}

groups! {
    /// The settings of a [`Broker`]. `Debug` and errors never show a password.
    BrokerConfig {
        url: Nodes,
        user: String,
        password: Secret,
        password_file: PathBuf,
        name: String,
        connect_timeout: Period,
        blocked_timeout: Period,
        shutdown_timeout: Period,
        liveness_timeout: Period,
        max_inflated_size: Size,
    }

    /// The settings of a worker, for [`WorkerBuilder::config`].
    WorkerConfig {
        concurrency: NonZeroU16,
        prefetch: NonZeroU16,
        timeout: Period,
        retry: Ladder,
        max_parked_bytes: Size,
    }

    /// The settings of a publisher, for [`PublisherBuilder::config`](crate::PublisherBuilder::config).
    PublisherConfig {
        timeout: Period,
        max_in_flight: NonZeroUsize,
        max_bytes_in_flight: Size,
        max_body_size: Size,
        rate: NonZeroU32,
        when_full: WhenFull,
        packing: Option<Packing>,
        compression: Option<Compression>,
    }
}

impl Broker {
    /// Connects as `AMQP_URL` and the other `AMQP_` variables of [`BrokerConfig`] say.
    pub async fn from_env() -> Result<Self, Error> {
        BrokerConfig::from_env("AMQP")?.builder()?.connect().await
    }
}

impl BrokerConfig {
    /// The nodes that `url` names, as it names them.
    pub fn nodes(&self) -> Result<Vec<ConnectOptions>, Error> {
        let missing =
            || Error::setting("url", "it is not set, in the configuration or as AMQP_URL");
        self.url.clone().ok_or_else(missing)?.0.map_err(|problem| Error::setting("url", problem))
    }

    /// Checks the URL and the login, and gives a builder with these settings.
    pub fn builder(&self) -> Result<BrokerBuilder, Error> {
        let mut nodes = self.nodes()?;
        if self.password.is_some() && self.password_file.is_some() {
            return Err(Error::setting("password_file", "password is set too"));
        }

        let mut builder = Broker::builder();
        for node in &mut nodes {
            if let Credentials::Plain { user, password } = &mut node.credentials {
                self.user.iter().for_each(|chosen| user.clone_from(chosen));
                self.password.iter().for_each(|chosen| password.clone_from(&chosen.0));
            }
        }
        if let Some(path) = &self.password_file {
            builder = log_in_by_file(builder, nodes.first().map(|node| &node.credentials), path)?;
        }
        Ok(nodes
            .into_iter()
            .fold(builder, BrokerBuilder::node)
            .set(self.name.clone(), BrokerBuilder::name)
            .set(self.connect_timeout, |it, Period(span)| it.connect_timeout(span))
            .set(self.blocked_timeout, |it, Period(span)| it.blocked_timeout(span))
            .set(self.shutdown_timeout, |it, Period(span)| it.shutdown_timeout(span))
            .set(self.liveness_timeout, |it, Period(span)| it.liveness_timeout(span))
            .set(self.max_inflated_size, |it, Size(bytes)| it.max_inflated_size(bytes)))
    }
}

impl<S, L> WorkerBuilder<S, L> {
    /// Applies the settings that `config` has, over those given so far.
    pub fn config(self, config: &WorkerConfig) -> Self {
        self.set(config.concurrency, |it, handlers| it.concurrency(handlers.get()))
            .set(config.prefetch, |it, deliveries| it.prefetch(deliveries.get()))
            .set(config.timeout, |it, Period(span)| it.timeout(span))
            .set(config.retry.clone(), |it, Ladder(delays)| it.retry(delays))
            .set(config.max_parked_bytes, |it, Size(bytes)| it.max_parked_bytes(bytes))
    }
}

impl crate::PublisherBuilder {
    /// Applies the settings that `config` has, over those given so far.
    pub fn config(self, config: &PublisherConfig) -> Self {
        self.set(config.timeout, |it, Period(span)| it.timeout(span))
            .set(config.max_in_flight, |it, messages| it.max_in_flight(messages.get()))
            .set(config.max_bytes_in_flight, |it, Size(bytes)| it.max_bytes_in_flight(bytes))
            .set(config.max_body_size, |it, Size(bytes)| it.max_body_size(bytes))
            .set(config.rate, |it, per_second| it.rate(per_second.get()))
            .set(config.when_full, Self::when_full)
            .set(config.packing.clone(), Self::packing)
            .set(config.compression, Self::compress)
    }
}

/// Calls a builder's method only if there is a value for it.
trait Builder: Sized {
    fn set<T>(self, value: Option<T>, method: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => method(self, value),
            None => self,
        }
    }
}

impl<B> Builder for B {}

/// The file is read now, to fail early, and at each connect, so that the secret can be rotated.
fn log_in_by_file(
    builder: BrokerBuilder,
    credentials: Option<&Credentials>,
    path: &Path,
) -> Result<BrokerBuilder, Error> {
    let Some(Credentials::Plain { user, .. }) = credentials else {
        return Err(Error::setting("password_file", "the URL logs in by certificate"));
    };
    read_password(path)?;
    let login = Arc::new((user.clone(), path.to_owned()));
    Ok(builder.credentials_provider(move || {
        let login = login.clone();
        let read = move || Ok::<_, BoxError>(Login::new(&login.0, read_password(&login.1)?));
        async move { tokio::task::spawn_blocking(read).await? }
    }))
}

/// The error leaves out the path, which may be a password in the wrong variable.
fn read_password(path: &Path) -> Result<String, Error> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| Error::setting("password_file", format!("cannot read it: {cause}")))?;
    match text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']) {
        "" => Err(Error::setting("password_file", "it is empty")),
        password => Ok(password.to_owned()),
    }
}

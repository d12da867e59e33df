//! `amqp://` and `amqps://` URIs. No error quotes the URI, since it may hold a password.

use std::str::FromStr;
use std::time::Duration;

use fluent_uri::Uri;
use fluent_uri::pct_enc::{EStr, Encoder};

use super::{ConnectOptions, Credentials, Heartbeat, Tls};
use crate::Error;

const ENCODING_HINT: &str =
    "percent-encode characters such as @ / ? # % in the user, password and virtual host";

impl FromStr for ConnectOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let uri = Uri::parse(text.trim()).map_err(|error| {
            Error::invalid_options(format_args!("not a URI ({error}); {ENCODING_HINT}"))
        })?;
        let (default_port, tls) = match uri.scheme().as_str().to_ascii_lowercase().as_str() {
            "amqp" => (5672, None),
            "amqps" => (5671, Some(Tls::new())),
            _ => return Err(wrong_start()),
        };
        let authority = uri.authority().ok_or_else(wrong_start)?;

        // Parts of the password would pass for a port and a virtual host in
        // `amqp://user:12/34@host`, and for a host and a parameter in `amqp://user:a@b?c@host`.
        let stray_login = text.matches('@').count() > usize::from(authority.has_userinfo());
        if uri.has_fragment() || stray_login {
            return Err(Error::invalid_options(ENCODING_HINT));
        }

        let host = authority.host().trim_start_matches('[').trim_end_matches(']');
        let host = match EStr::<fluent_uri::pct_enc::encoder::Path>::new(host) {
            Some(host) if !host.is_empty() => decode(host, "host")?,
            _ => "localhost".into(),
        };
        let port = authority
            .port_to_u16()
            .map_err(|_| Error::invalid_options("the port is over 65535"))?;
        let mut options = Self { tls, ..Self::new(host, port.unwrap_or(default_port)) };

        if let Some(login) = authority.userinfo() {
            options.credentials = match login.split_once(':') {
                Some((user, password)) => {
                    Credentials::plain(decode(user, "user")?, decode(password, "password")?)
                }
                None => Credentials::plain(decode(login, "user")?, "guest"),
            };
        }
        if let Some((_, virtual_host)) = uri.path().split_once('/') {
            if virtual_host.as_str().contains('/') {
                return Err(Error::invalid_options("write a / in the virtual host as %2f"));
            }
            options.virtual_host = decode(virtual_host, "virtual host")?;
        }

        let mut query = Query::default();
        for pair in uri.query().into_iter().flat_map(|query| query.split('&')) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, EStr::EMPTY));
            if !pair.is_empty() {
                query.set(name.as_str(), decode(value, "query")?, &mut options)?;
            }
        }
        query.finish(options)
    }
}

/// The parameters that only mean something together.
#[derive(Default)]
struct Query {
    mechanism_chosen: bool,
    ca_file: Option<String>,
    certificate_file: Option<String>,
    key_file: Option<String>,
    server_name: Option<String>,
    verify: Option<String>,
}

impl Query {
    fn set(
        &mut self,
        name: &str,
        value: String,
        options: &mut ConnectOptions,
    ) -> Result<(), Error> {
        match name {
            "heartbeat" => {
                options.heartbeat = match number::<u16>(name, &value)? {
                    0 => Heartbeat::Off,
                    seconds => Heartbeat::Every(Duration::from_secs(seconds.into())),
                }
            }
            "connection_timeout" => {
                options.connect_timeout = Duration::from_millis(number(name, &value)?);
            }
            "channel_max" => options.channel_max = number(name, &value)?,
            "frame_max" => options.frame_max = number(name, &value)?,
            // The parameter repeats in order of preference; the first that we speak wins.
            "auth_mechanism" if self.mechanism_chosen => {}
            "auth_mechanism" => {
                self.mechanism_chosen = true;
                match value.to_ascii_lowercase().as_str() {
                    "plain" | "amqplain" => {}
                    "external" => options.credentials = Credentials::External,
                    _ => return Err(Error::invalid_options("auth_mechanism is plain or external")),
                }
            }
            "cacertfile" => self.ca_file = Some(value),
            "certfile" => self.certificate_file = Some(value),
            "keyfile" => self.key_file = Some(value),
            "server_name_indication" => self.server_name = Some(value),
            "verify" => self.verify = Some(value),
            "password" => {
                return Err(Error::invalid_options(
                    "encrypted key files are not supported; decrypt the key with `openssl pkey`",
                ));
            }
            _ => return Err(Error::invalid_options(format_args!("unknown parameter `{name}`"))),
        }
        Ok(())
    }

    fn finish(self, mut options: ConnectOptions) -> Result<ConnectOptions, Error> {
        let Some(mut tls) = options.tls.take() else {
            let given =
                [self.ca_file, self.certificate_file, self.key_file, self.server_name, self.verify];
            return match given.iter().any(Option::is_some) {
                // Ignoring them would send the password in clear to someone who expects TLS.
                true => Err(Error::invalid_options("TLS parameters need amqps://")),
                false => Ok(options),
            };
        };
        if let Some(path) = self.ca_file {
            tls = tls.ca_file(path);
        }
        tls.server_name = self.server_name;
        tls = match (self.certificate_file, self.key_file) {
            (Some(certificate), Some(key)) => tls.identity(certificate, key),
            (Some(both), None) => tls.identity(&both, &both),
            (None, Some(_)) => return Err(Error::invalid_options("keyfile needs certfile")),
            (None, None) => tls,
        };
        options.tls = Some(match self.verify.as_deref() {
            None | Some("verify_peer") => tls,
            Some("verify_none") => tls.danger_accept_any_certificate(),
            Some(_) => return Err(Error::invalid_options("verify is verify_peer or verify_none")),
        });
        Ok(options)
    }
}

fn decode<E: Encoder>(part: &EStr<E>, what: &str) -> Result<String, Error> {
    let text = part.decode().to_string();
    text.map(Into::into)
        .map_err(|_| Error::invalid_options(format_args!("the {what} is not UTF-8")))
}

fn number<T: FromStr<Err: std::fmt::Display>>(name: &str, value: &str) -> Result<T, Error> {
    value.parse().map_err(|error| Error::invalid_options(format_args!("{name}: {error}")))
}

fn wrong_start() -> Error {
    Error::invalid_options("the URI must start with amqp:// or amqps://")
}

//! The server's side of the handshake.

use amqp_codec::method::{
    ConnectionOpen, ConnectionOpenOk, ConnectionStart, ConnectionStartOk, ConnectionTune,
    ConnectionTuneOk,
};
use amqp_codec::{FrameMax, Method, PROTOCOL_HEADER, Table};

use super::Peer;

/// What the server says of itself. The default is RabbitMQ 4.2.5, as it comes.
#[derive(Debug, Clone)]
pub struct Greeting {
    /// The `version` among its properties.
    pub version: &'static str,
    /// The SASL mechanisms, with spaces between them.
    pub mechanisms: &'static str,
    /// The limits and the heartbeat that it offers.
    pub tune: ConnectionTune,
}

impl Default for Greeting {
    fn default() -> Self {
        Self {
            version: "4.2.5",
            mechanisms: "PLAIN AMQPLAIN",
            tune: ConnectionTune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 },
        }
    }
}

/// What the client said in the handshake.
#[derive(Debug, Clone, Default)]
pub struct Login {
    /// Its properties, `capabilities` and `connection_name` among them.
    pub properties: Table,
    /// The SASL mechanism.
    pub mechanism: String,
    /// The SASL response.
    pub response: Vec<u8>,
    /// The limits and the heartbeat that it chose.
    pub tune: ConnectionTuneOk,
    /// The virtual host.
    pub virtual_host: String,
}

impl Peer {
    /// The whole handshake.
    pub async fn handshake(&mut self, greeting: &Greeting) -> Login {
        let mut login = self.greet(greeting).await;
        self.tune(greeting, &mut login).await;
        self.send(0, ConnectionOpenOk {}).await;
        login
    }

    /// The handshake's first part: up to the client's `start-ok`, which is left unanswered.
    pub async fn greet(&mut self, greeting: &Greeting) -> Login {
        assert_eq!(self.read_bytes(PROTOCOL_HEADER.len()).await, &PROTOCOL_HEADER[..]);
        let properties = Table::new().with("product", "RabbitMQ").with("version", greeting.version);
        let start = ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: properties.view(),
            mechanisms: greeting.mechanisms.into(),
            locales: "en_US".into(),
        };
        self.send(0, start).await;
        let answer = self.expect_any(0, ConnectionStartOk::ID).await;
        let Method::ConnectionStartOk(answer) = answer.method() else { unreachable!() };
        Login {
            properties: answer.client_properties.into(),
            mechanism: answer.mechanism.to_string(),
            response: answer.response.expose().into(),
            ..Login::default()
        }
    }

    /// The handshake's second part: up to the client's `open`, which is left unanswered.
    pub async fn tune(&mut self, greeting: &Greeting, login: &mut Login) {
        self.send(0, greeting.tune).await;
        let tune = self.expect_any(0, ConnectionTuneOk::ID).await;
        let open = self.expect_any(0, ConnectionOpen::ID).await;
        let (Method::ConnectionTuneOk(tune), Method::ConnectionOpen(open)) =
            (tune.method(), open.method())
        else {
            unreachable!()
        };
        self.frame_max = FrameMax::new(tune.frame_max).expect("a frame_max of 4096 or more");
        login.tune = tune;
        login.virtual_host = open.virtual_host.to_string();
    }
}

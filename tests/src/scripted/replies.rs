//! The exchanges that most scripts need, played as a healthy broker would.

use amqp_codec::method::*;
use amqp_codec::{Method, Properties, ReplyCode};

use super::{Peer, Sent};

impl Peer {
    /// Expects this kind of method next, and gives the usual reply.
    pub async fn answer(&mut self, channel: u16, id: MethodId) -> Sent {
        let sent = self.expect_any(channel, id).await;
        self.reply_to(&sent).await;
        sent
    }

    /// Gives the usual reply, if the method has one. Every queue is empty.
    pub async fn reply_to(&mut self, sent: &Sent) {
        if let Some(reply) = usual_reply(sent.method()) {
            self.send(sent.channel, reply).await;
        }
    }

    /// Gives the usual replies until a method of this kind comes, which is left unanswered.
    /// Publishes are not confirmed.
    pub async fn answer_until(&mut self, id: MethodId) -> Sent {
        loop {
            let sent = tokio::time::timeout(crate::PATIENCE, self.receive()).await;
            let sent = sent.ok().flatten().unwrap_or_else(|| panic!("the client never sent {id}"));
            if sent.method().id() == id {
                return sent;
            }
            self.reply_to(&sent).await;
        }
    }

    /// Gives the usual replies until the client hangs up, and returns all that it sent.
    /// Publishes are not confirmed.
    pub async fn answer_all(&mut self) -> Vec<Sent> {
        let mut transcript = Vec::new();
        while let Some(sent) = self.receive().await {
            self.reply_to(&sent).await;
            transcript.push(sent);
        }
        transcript
    }

    /// Lets the client open this channel, with confirms.
    pub async fn accept_channel(&mut self, channel: u16) {
        self.answer(channel, ChannelOpen::ID).await;
        self.answer(channel, ConfirmSelect::ID).await;
    }

    /// Lets the client start a consumer, after any `qos`, and returns its tag.
    pub async fn accept_consumer(&mut self, channel: u16) -> String {
        let sent = self.answer_until(BasicConsume::ID).await;
        assert_eq!(sent.channel, channel);
        self.reply_to(&sent).await;
        let Method::BasicConsume(consume) = sent.method() else { unreachable!() };
        consume.consumer_tag.to_string()
    }

    /// Expects a whole publish next.
    pub async fn expect_publish(&mut self, channel: u16) -> Sent {
        self.expect_any(channel, BasicPublish::ID).await
    }

    /// Sends a first delivery without properties, from the default exchange.
    pub async fn deliver(&mut self, channel: u16, consumer: &str, delivery_tag: u64, body: &[u8]) {
        let consumer_tag = consumer.into();
        let deliver = BasicDeliver { consumer_tag, delivery_tag, ..BasicDeliver::default() };
        self.send_message(channel, deliver, &Properties::default(), body).await;
    }

    /// Closes a channel for the fault of `cause`, and expects the client to agree.
    pub async fn close_channel(&mut self, channel: u16, code: ReplyCode, cause: MethodId) {
        let text = code.name().unwrap_or_default().into();
        self.send(channel, ChannelClose { code, text, cause }).await;
        self.expect(channel, ChannelCloseOk {}).await;
    }

    /// Closes the connection, and expects the client to agree and hang up.
    pub async fn close_connection(&mut self, code: ReplyCode, text: &str) {
        self.send(0, ConnectionClose { code, text: text.into(), cause: MethodId::default() }).await;
        self.expect(0, ConnectionCloseOk {}).await;
        self.expect_hang_up().await;
    }
}

fn usual_reply(request: Method<'_>) -> Option<Method<'_>> {
    Some(match request {
        Method::ConnectionClose(_) => ConnectionCloseOk {}.into(),
        Method::ConnectionUpdateSecret(_) => ConnectionUpdateSecretOk {}.into(),
        Method::ChannelOpen(_) => ChannelOpenOk {}.into(),
        Method::ChannelClose(_) => ChannelCloseOk {}.into(),
        Method::ExchangeDeclare(_) => ExchangeDeclareOk {}.into(),
        Method::ExchangeDelete(_) => ExchangeDeleteOk {}.into(),
        Method::ExchangeBind(_) => ExchangeBindOk {}.into(),
        Method::ExchangeUnbind(_) => ExchangeUnbindOk {}.into(),
        Method::QueueDeclare(QueueDeclare { queue, .. }) => {
            QueueDeclareOk { queue, ..QueueDeclareOk::default() }.into()
        }
        Method::QueueBind(_) => QueueBindOk {}.into(),
        Method::QueueUnbind(_) => QueueUnbindOk {}.into(),
        Method::QueuePurge(_) => QueuePurgeOk::default().into(),
        Method::QueueDelete(_) => QueueDeleteOk::default().into(),
        Method::BasicQos(_) => BasicQosOk {}.into(),
        Method::BasicConsume(BasicConsume { consumer_tag, .. }) => {
            BasicConsumeOk { consumer_tag }.into()
        }
        Method::BasicCancel(BasicCancel { consumer_tag, nowait: false }) => {
            BasicCancelOk { consumer_tag }.into()
        }
        Method::BasicGet(_) => BasicGetEmpty {}.into(),
        Method::ConfirmSelect(_) => ConfirmSelectOk {}.into(),
        Method::TxSelect(_) => TxSelectOk {}.into(),
        Method::TxCommit(_) => TxCommitOk {}.into(),
        Method::TxRollback(_) => TxRollbackOk {}.into(),
        _ => return None,
    })
}

//! Every method. Each one's fields are stated once, so encoder and decoder cannot drift apart.

mod define;

use std::fmt;

use bytes::BytesMut;

use self::define::{method, methods, pack_flags, unpack_flags};
use crate::frame::write_frame;
use crate::wire::Field;
use crate::{
    DecodeError, EncodeError, FrameKind, FrameMax, LongStr, ReplyCode, Secret, ShortStr, TableRef,
};

/// A method's class and number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct MethodId {
    /// The class id.
    pub class: u16,
    /// The method id within the class.
    pub method: u16,
}

impl MethodId {
    #[inline]
    fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.class) << 16 | u32::from(self.method)).to_be_bytes()
    }
}

impl Field<'_> for MethodId {
    fn read(input: &mut &[u8]) -> Result<Self, DecodeError> {
        Ok(Self { class: u16::read(input)?, method: u16::read(input)? })
    }

    fn write(&self, _: &'static str, out: &mut BytesMut) -> Result<(), EncodeError> {
        out.extend_from_slice(&self.to_bytes());
        Ok(())
    }
}

impl fmt::Display for MethodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "method {}.{}", self.class, self.method),
        }
    }
}

methods! {
    10 10 "connection.start" ConnectionStart<'a> {
        version_major: u8, version_minor: u8, server_properties: TableRef<'a>,
        mechanisms: LongStr<'a>, locales: LongStr<'a>
    }
    10 11 "connection.start-ok" ConnectionStartOk<'a> {
        client_properties: TableRef<'a>, mechanism: ShortStr<'a>, response: Secret<'a>,
        locale: ShortStr<'a>
    }
    10 20 "connection.secure" ConnectionSecure<'a> { challenge: LongStr<'a> }
    10 21 "connection.secure-ok" ConnectionSecureOk<'a> { response: Secret<'a> }
    10 30 "connection.tune" ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 31 "connection.tune-ok" ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 40 "connection.open" ConnectionOpen<'a> { virtual_host: ShortStr<'a>, _: ShortStr, _: u8 }
    10 41 "connection.open-ok" ConnectionOpenOk { _: ShortStr }
    10 50 "connection.close" ConnectionClose<'a> { code: ReplyCode, text: ShortStr<'a>, cause: MethodId }
    10 51 "connection.close-ok" ConnectionCloseOk {}
    10 60 "connection.blocked" ConnectionBlocked<'a> { reason: ShortStr<'a> }
    10 61 "connection.unblocked" ConnectionUnblocked {}
    10 70 "connection.update-secret" ConnectionUpdateSecret<'a> { new_secret: Secret<'a>, reason: ShortStr<'a> }
    10 71 "connection.update-secret-ok" ConnectionUpdateSecretOk {}

    20 10 "channel.open" ChannelOpen { _: ShortStr }
    20 11 "channel.open-ok" ChannelOpenOk { _: LongStr }
    20 20 "channel.flow" ChannelFlow { [active] }
    20 21 "channel.flow-ok" ChannelFlowOk { [active] }
    20 40 "channel.close" ChannelClose<'a> { code: ReplyCode, text: ShortStr<'a>, cause: MethodId }
    20 41 "channel.close-ok" ChannelCloseOk {}

    30 10 "access.request" AccessRequest<'a> { realm: ShortStr<'a>, [exclusive passive active write read] }
    30 11 "access.request-ok" AccessRequestOk { ticket: u16 }

    40 10 "exchange.declare" ExchangeDeclare<'a> {
        _: u16, exchange: ShortStr<'a>, kind: ShortStr<'a>,
        [passive durable auto_delete internal nowait], arguments: TableRef<'a>
    }
    40 11 "exchange.declare-ok" ExchangeDeclareOk {}
    40 20 "exchange.delete" ExchangeDelete<'a> { _: u16, exchange: ShortStr<'a>, [if_unused nowait] }
    40 21 "exchange.delete-ok" ExchangeDeleteOk {}
    40 30 "exchange.bind" ExchangeBind<'a> {
        _: u16, destination: ShortStr<'a>, source: ShortStr<'a>, routing_key: ShortStr<'a>,
        [nowait], arguments: TableRef<'a>
    }
    40 31 "exchange.bind-ok" ExchangeBindOk {}
    40 40 "exchange.unbind" ExchangeUnbind<'a> {
        _: u16, destination: ShortStr<'a>, source: ShortStr<'a>, routing_key: ShortStr<'a>,
        [nowait], arguments: TableRef<'a>
    }
    40 51 "exchange.unbind-ok" ExchangeUnbindOk {}

    50 10 "queue.declare" QueueDeclare<'a> {
        _: u16, queue: ShortStr<'a>, [passive durable exclusive auto_delete nowait],
        arguments: TableRef<'a>
    }
    50 11 "queue.declare-ok" QueueDeclareOk<'a> { queue: ShortStr<'a>, message_count: u32, consumer_count: u32 }
    50 20 "queue.bind" QueueBind<'a> {
        _: u16, queue: ShortStr<'a>, exchange: ShortStr<'a>, routing_key: ShortStr<'a>,
        [nowait], arguments: TableRef<'a>
    }
    50 21 "queue.bind-ok" QueueBindOk {}
    50 30 "queue.purge" QueuePurge<'a> { _: u16, queue: ShortStr<'a>, [nowait] }
    50 31 "queue.purge-ok" QueuePurgeOk { message_count: u32 }
    50 40 "queue.delete" QueueDelete<'a> { _: u16, queue: ShortStr<'a>, [if_unused if_empty nowait] }
    50 41 "queue.delete-ok" QueueDeleteOk { message_count: u32 }
    50 50 "queue.unbind" QueueUnbind<'a> {
        _: u16, queue: ShortStr<'a>, exchange: ShortStr<'a>, routing_key: ShortStr<'a>,
        arguments: TableRef<'a>
    }
    50 51 "queue.unbind-ok" QueueUnbindOk {}

    60 10 "basic.qos" BasicQos { prefetch_size: u32, prefetch_count: u16, [global] }
    60 11 "basic.qos-ok" BasicQosOk {}
    60 20 "basic.consume" BasicConsume<'a> {
        _: u16, queue: ShortStr<'a>, consumer_tag: ShortStr<'a>,
        [no_local no_ack exclusive nowait], arguments: TableRef<'a>
    }
    60 21 "basic.consume-ok" BasicConsumeOk<'a> { consumer_tag: ShortStr<'a> }
    60 30 "basic.cancel" BasicCancel<'a> { consumer_tag: ShortStr<'a>, [nowait] }
    60 31 "basic.cancel-ok" BasicCancelOk<'a> { consumer_tag: ShortStr<'a> }
    60 40 "basic.publish" BasicPublish<'a> {
        _: u16, exchange: ShortStr<'a>, routing_key: ShortStr<'a>, [mandatory immediate]
    }
    60 50 "basic.return" BasicReturn<'a> {
        code: ReplyCode, text: ShortStr<'a>, exchange: ShortStr<'a>, routing_key: ShortStr<'a>
    }
    60 60 "basic.deliver" BasicDeliver<'a> {
        consumer_tag: ShortStr<'a>, delivery_tag: u64, [redelivered], exchange: ShortStr<'a>,
        routing_key: ShortStr<'a>
    }
    60 70 "basic.get" BasicGet<'a> { _: u16, queue: ShortStr<'a>, [no_ack] }
    60 71 "basic.get-ok" BasicGetOk<'a> {
        delivery_tag: u64, [redelivered], exchange: ShortStr<'a>, routing_key: ShortStr<'a>,
        message_count: u32
    }
    60 72 "basic.get-empty" BasicGetEmpty { _: ShortStr }
    60 80 "basic.ack" BasicAck { delivery_tag: u64, [multiple] }
    60 90 "basic.reject" BasicReject { delivery_tag: u64, [requeue] }
    60 100 "basic.recover-async" BasicRecoverAsync { [requeue] }
    60 110 "basic.recover" BasicRecover { [requeue] }
    60 111 "basic.recover-ok" BasicRecoverOk {}
    60 120 "basic.nack" BasicNack { delivery_tag: u64, [multiple requeue] }

    85 10 "confirm.select" ConfirmSelect { [nowait] }
    85 11 "confirm.select-ok" ConfirmSelectOk {}

    90 10 "tx.select" TxSelect {}
    90 11 "tx.select-ok" TxSelectOk {}
    90 20 "tx.commit" TxCommit {}
    90 21 "tx.commit-ok" TxCommitOk {}
    90 30 "tx.rollback" TxRollback {}
    90 31 "tx.rollback-ok" TxRollbackOk {}
}

//! Which publish a returned message is. A return carries no sequence number.

use amqp_codec::{ContentHeader, Method, Properties, TableRef};

use super::store::frames;
use crate::Message;

/// How well a stored message fits a returned one; a better fit is greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    /// Route, body and ids agree, and so do this many headers. A broker plugin may have added
    /// or rewritten the others.
    Close(usize),
    /// The headers agree too, which matters on a headers exchange.
    Same,
}

/// `None` if `stored`, with the body `chained` to it, cannot be what came back.
pub(super) fn likeness(stored: &[u8], chained: &[u8], returned: &Message) -> Option<Likeness> {
    let mut payloads = frames(stored).map(|(_, payload)| payload);
    let Method::BasicPublish(method) = Method::decode(payloads.next()?).ok()? else {
        return None;
    };
    let sent = ContentHeader::decode(payloads.next()?).ok()?.properties;
    let back = returned.properties();
    if !method.mandatory
        || method.exchange != returned.exchange()
        || method.routing_key != returned.routing_key()
        || sent.message_id != back.message_id
        || sent.correlation_id != back.correlation_id
    {
        return None;
    }
    let unmatched = payloads
        .chain([chained])
        .try_fold(&returned.body[..], |rest, piece| rest.strip_prefix(piece))?;
    unmatched.is_empty().then(|| compare_headers(&sent, &back))
}

/// By value and in any order, since the broker encodes them anew and removes `BCC`.
fn compare_headers(sent: &Properties<'_>, back: &Properties<'_>) -> Likeness {
    fn sorted(
        table: Option<TableRef<'_>>,
    ) -> Vec<(amqp_codec::ShortStr<'_>, amqp_codec::Value<'_>)> {
        let entries = table.unwrap_or_default().iter().flatten();
        let mut entries: Vec<_> = entries.filter(|(key, _)| *key != "BCC").collect();
        entries.sort_by_key(|(key, _)| *key);
        entries.dedup_by_key(|(key, _)| *key);
        entries
    }

    let (sent, back) = (sorted(sent.headers), sorted(back.headers));
    if sent == back {
        return Likeness::Same;
    }
    let agreeing = sent.iter().filter(|(key, value)| {
        back.binary_search_by_key(key, |(key, _)| *key).is_ok_and(|found| back[found].1 == *value)
    });
    Likeness::Close(agreeing.count())
}

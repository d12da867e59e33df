//! Building a pack.

use amqp_engine::{Properties, Publish, ShortStr, Table, TableRef};
use bytes::{BufMut, BytesMut};

use super::{
    Buffers, CountingId, FORMAT, FORMAT_HEADER, HAS_CORRELATION_ID, HAS_HEADERS, HAS_ID,
    ITEMS_HEADER, SIZE_HEADER, VERSION,
};

/// The room for a pack's properties and headers. It fits the smallest frame that RabbitMQ 4
/// allows, with room for what the broker adds.
const HEADER_ROOM: usize = 7 << 10;

/// A message that can be packed.
pub(crate) struct Item<'a> {
    publish: &'a Publish<'a>,
    /// The encoded properties that the broker sees, which all items of a pack must share.
    shape: &'a [u8],
    own_headers: TableRef<'a>,
}

impl<'a> Item<'a> {
    /// `None` if the message has to travel alone, which is also how an invalid one fails alone.
    #[inline]
    pub(crate) fn new(
        publish: &'a Publish<'a>,
        routed_headers: TableRef<'a>,
        own_headers: TableRef<'a>,
        scratch: &'a mut BytesMut,
    ) -> Option<Self> {
        let properties = &publish.properties;
        let names = [
            Some(publish.exchange),
            Some(publish.routing_key),
            properties.message_id,
            properties.correlation_id,
        ];
        let headers = properties.headers.unwrap_or_default();
        if names.into_iter().flatten().any(|name| name.len() > 255)
            || headers.fault().is_some()
            || headers.as_bytes().len() > HEADER_ROOM / 4
            // A pack of packs would not unpack, and an encoding would be taken for the whole body's.
            || headers.get(FORMAT_HEADER).is_some()
            || properties.content_encoding.is_some()
        {
            return None;
        }
        let headers = Some(routed_headers).filter(|headers| !headers.is_empty());
        scratch.clear();
        Properties { message_id: None, correlation_id: None, headers, ..*properties }
            .encode(scratch)
            .ok()?;
        Some(Self { publish, shape: scratch, own_headers })
    }

    /// The most that its run can take, besides its headers.
    #[inline]
    fn run_size(&self) -> usize {
        let Properties { message_id, correlation_id, .. } = self.publish.properties;
        5 + message_id.unwrap_or_default().len() + correlation_id.unwrap_or_default().len()
    }
}

pub(crate) struct PackWriter {
    exchange: Vec<u8>,
    routing_key: Vec<u8>,
    mandatory: bool,
    shape: Vec<u8>,
    /// The first item's encoded properties.
    first: BytesMut,
    body: BytesMut,
    items: u32,
    runs: Vec<u8>,
    /// Where each run begins in `runs`.
    run_starts: Vec<usize>,
    /// What the last run's items have in common.
    run_correlation_id: Option<Vec<u8>>,
    run_headers: Vec<u8>,
    last_id: CountingId,
    /// Whether all items so far have the same headers, which then stand on the pack and in no run.
    uniform_headers: bool,
}

impl PackWriter {
    pub(crate) fn new(first: &Item<'_>, buffers: &mut Buffers) -> Self {
        let publish = first.publish;
        let mut writer = Self {
            exchange: publish.exchange.as_bytes().to_vec(),
            routing_key: publish.routing_key.as_bytes().to_vec(),
            mandatory: publish.mandatory,
            shape: first.shape.to_vec(),
            first: BytesMut::new(),
            body: buffers.take(),
            items: 0,
            runs: vec![VERSION],
            run_starts: Vec::new(),
            run_correlation_id: None,
            run_headers: Vec::new(),
            last_id: CountingId::default(),
            uniform_headers: true,
        };
        let _checked_by_item = publish.properties.encode(&mut writer.first);
        writer.start_run(first);
        writer.add_body(&publish.body);
        writer
    }

    pub(crate) fn routing_key(&self) -> ShortStr<'_> {
        (&self.routing_key).into()
    }

    /// Adds the item, unless it differs in what the broker sees or does not fit.
    #[inline]
    pub(crate) fn push(&mut self, item: &Item<'_>, max_bytes: usize) -> bool {
        let publish = item.publish;
        if !same(publish.routing_key.as_bytes(), &self.routing_key)
            || !same(publish.exchange.as_bytes(), &self.exchange)
            || publish.mandatory != self.mandatory
            || item.shape != self.shape
            || self.body.len() + 4 + publish.body.len() > max_bytes
        {
            return false;
        }
        let same_headers = same(item.own_headers.as_bytes(), &self.run_headers);
        let own = 4 + item.own_headers.as_bytes().len();
        let header_bytes = match (self.uniform_headers, same_headers) {
            (true, true) => 0,
            (true, false) => own + self.run_starts.len() * (4 + self.run_headers.len()),
            (false, _) => own,
        };
        if self.first.len() + self.runs.len() + item.run_size() + header_bytes > HEADER_ROOM {
            return false;
        }
        if self.uniform_headers && !same_headers {
            self.move_headers_into_runs();
        }

        let Properties { message_id, correlation_id, .. } = publish.properties;
        let continues_run = same_headers
            && correlation_id.map(ShortStr::as_bytes) == self.run_correlation_id.as_deref()
            && self.last_id.advance()
            && message_id.is_some_and(|id| id == &self.last_id.id);
        match self.run_starts.last().and_then(|&start| self.runs[start..].first_chunk_mut()) {
            Some(count) if continues_run => *count = (u16::from_be_bytes(*count) + 1).to_be_bytes(),
            _ => self.start_run(item),
        }
        self.add_body(&publish.body);
        true
    }

    /// Hands the finished message to `send`. A pack of one is an ordinary message.
    pub(crate) fn finish<T>(self, buffers: &mut Buffers, send: impl FnOnce(Publish<'_>) -> T) -> T {
        let first = Properties::decode(&self.first).unwrap_or_default();
        let headers;
        let (properties, start) = if self.items == 1 {
            (first, 4)
        } else {
            let common = match self.uniform_headers {
                true => first.headers,
                false => Properties::decode(&self.shape).unwrap_or_default().headers,
            };
            headers = Table::from(common.unwrap_or_default())
                .with(FORMAT_HEADER, FORMAT)
                .with(SIZE_HEADER, self.items as i32)
                .with(ITEMS_HEADER, &self.runs[..]);
            (Properties { headers: Some(headers.view()), correlation_id: None, ..first }, 0)
        };
        buffers.lend(self.body, start, |body| {
            let mut publish =
                Publish::new(&self.exchange, &self.routing_key, body).properties(properties);
            publish.mandatory = self.mandatory;
            send(publish)
        })
    }

    fn start_run(&mut self, item: &Item<'_>) {
        let Properties { message_id, correlation_id, .. } = item.publish.properties;
        let headers = item.own_headers.as_bytes();
        let flag = |flag, present: bool| if present { flag } else { 0 };

        self.run_starts.push(self.runs.len());
        self.runs.put_u16(1);
        self.runs.push(
            flag(HAS_ID, message_id.is_some()) | flag(HAS_CORRELATION_ID, correlation_id.is_some()),
        );
        for text in [message_id, correlation_id].into_iter().flatten() {
            self.runs.push(text.len() as u8);
            self.runs.extend_from_slice(text.as_bytes());
        }

        self.last_id.set(message_id.unwrap_or_default().as_bytes());
        self.run_correlation_id = correlation_id.map(|id| id.as_bytes().to_vec());
        headers.clone_into(&mut self.run_headers);
        if !self.uniform_headers {
            self.add_headers_to_last_run();
        }
    }

    fn add_headers_to_last_run(&mut self) {
        if let Some(start) = self.run_starts.last().filter(|_| !self.run_headers.is_empty()) {
            self.runs[start + size_of::<u16>()] |= HAS_HEADERS;
            self.runs.put_u32(self.run_headers.len() as u32);
            self.runs.extend_from_slice(&self.run_headers);
        }
    }

    fn move_headers_into_runs(&mut self) {
        self.uniform_headers = false;
        let bare = std::mem::replace(&mut self.runs, vec![VERSION]);
        let mut bounds = std::mem::take(&mut self.run_starts);
        bounds.push(bare.len());
        for run in bounds.windows(2) {
            self.run_starts.push(self.runs.len());
            self.runs.extend_from_slice(&bare[run[0]..run[1]]);
            self.add_headers_to_last_run();
        }
    }

    #[inline]
    fn add_body(&mut self, body: &[u8]) {
        self.body.put_u32(body.len() as u32);
        self.body.extend_from_slice(body);
        self.items += 1;
    }
}

/// `==`, without a call to `memcmp` for empty slices: its masked load from their dangling
/// pointers took a quarter of a packing publisher's time.
#[inline]
fn same(left: &[u8], right: &[u8]) -> bool {
    left.len() == right.len() && (left.is_empty() || left == right)
}

//! Reading a pack.

use std::io::Write;

use amqp_engine::{Message, Properties, ShortStr, Table, TableRef, Value};
use bytes::{Buf, Bytes, BytesMut};

use super::{
    CountingId, FORMAT, FORMAT_HEADER, HAS_CORRELATION_ID, HAS_HEADERS, HAS_ID, ITEMS_HEADER,
    SIZE_HEADER, VERSION,
};
use crate::worker::is_record;

/// Each item gets a copy of the pack's properties, so a small message could cost gigabytes.
const MAX_UNPACKED_PROPERTIES: usize = 64 << 20;

/// Each item can cost a worker a copy under way, however small it is.
const MAX_UNPACKED_ITEMS: usize = 1 << 16;

/// The items of a pack or a Spring AMQP batch, as ordinary messages.
///
/// Workers unpack by themselves; this is for those who consume with the [`engine`](crate::engine).
#[derive(Debug)]
pub struct Unpacker {
    /// The pack's route, with the properties that its items have in common.
    template: Message,
    bodies: Bytes,
    total: usize,
    index: usize,
    /// The runs not yet begun; `None` in a batch that does not describe its items.
    runs: Option<Bytes>,
    left_in_run: u16,
    id: Option<CountingId>,
    correlation_id: Option<Vec<u8>>,
    headers: Table,
    arena: BytesMut,
}

/// Why a message that says it is a pack cannot be read as one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("malformed pack: {0}")]
pub struct MalformedPack(&'static str);

impl Unpacker {
    /// Whether `message` says that it is a pack.
    #[inline]
    pub fn is_pack(message: &Message) -> bool {
        super::is_pack(&message.properties())
    }

    /// Checks the whole pack, so that reading its items cannot fail halfway.
    pub fn new(pack: &Message) -> Result<Self, MalformedPack> {
        let properties = pack.properties();
        if properties.header(FORMAT_HEADER).and_then(Value::as_str) != Some(FORMAT) {
            return Err(MalformedPack("its format is not lengthHeader4"));
        }
        let total = count_bodies(pack.body())?;
        if properties
            .header(SIZE_HEADER)
            .is_some_and(|size| size.as_i64() != i64::try_from(total).ok())
        {
            return Err(MalformedPack("amqp_batchSize is not the number of its items"));
        }

        let mut common = Table::from(properties.headers.unwrap_or_default());
        common.retain(|key| {
            ![FORMAT_HEADER, SIZE_HEADER, ITEMS_HEADER].iter().any(|name| key == *name)
        });
        let mut arena = BytesMut::new();
        let shared = Properties {
            headers: Some(common.view()).filter(|table| !table.is_empty()),
            ..properties
        };
        let template = pack.with_content(&shared, Bytes::new(), &mut arena);
        let template = template.map_err(|_| MalformedPack("its headers cannot be read"))?;

        let (runs, run_bytes) = match properties.header(ITEMS_HEADER) {
            None => (None, 0),
            Some(value) => match value.as_bytes() {
                Some([VERSION, runs @ ..]) => {
                    (Some(Bytes::copy_from_slice(runs)), check_runs(runs, total)?)
                }
                _ => return Err(MalformedPack("its items are described in an unknown version")),
            },
        };
        if total.saturating_mul(template.size()).saturating_add(run_bytes) > MAX_UNPACKED_PROPERTIES
        {
            return Err(MalformedPack("its items' properties would take over 64 MiB"));
        }
        Ok(Self {
            template,
            bodies: pack.body().clone(),
            total,
            index: 0,
            runs,
            left_in_run: 0,
            id: None,
            correlation_id: properties.correlation_id.map(|id| id.as_bytes().to_vec()),
            headers: common,
            arena,
        })
    }

    /// Moves the id, correlation id and headers on to the next item's.
    #[inline]
    fn describe_next(&mut self) -> Option<()> {
        if self.left_in_run > 0 {
            self.left_in_run -= 1;
            self.id.iter_mut().for_each(|id| _ = id.advance());
            return Some(());
        }
        let shared = self.template.properties();
        let Some(runs) = &mut self.runs else {
            // Spring gives every item the batch's id, which deduplication would take for repeats.
            if let Some(batch_id) = shared.message_id.filter(|id| !id.is_empty()) {
                let id = &mut self.id.get_or_insert_default().id;
                batch_id.as_bytes().clone_into(id);
                write!(id, ":{}", self.index).ok()?;
                id.drain(..id.len().saturating_sub(255));
            }
            return Some(());
        };

        let mut rest = &runs[..];
        let run = read_run(&mut rest)?;
        self.left_in_run = run.items - 1;
        match run.id {
            Some(id) => self.id.get_or_insert_default().set(id),
            None => self.id = None,
        }
        self.correlation_id = run.correlation_id.map(<[u8]>::to_vec);
        self.headers = merge(shared.headers.unwrap_or_default(), run.headers);
        runs.advance(runs.len() - rest.len());
        Some(())
    }
}

impl Iterator for Unpacker {
    type Item = Message;

    #[inline]
    fn next(&mut self) -> Option<Message> {
        let len = self.bodies.try_get_u32().ok()? as usize;
        let body = self.bodies.split_to(len);
        self.describe_next()?;
        self.index += 1;

        let properties = Properties {
            message_id: self.id.as_ref().map(|id| (&id.id).into()),
            correlation_id: self.correlation_id.as_ref().map(ShortStr::from),
            headers: Some(self.headers.view()).filter(|table| !table.is_empty()),
            ..self.template.properties()
        };
        if self.arena.capacity() < 256 {
            self.arena = BytesMut::with_capacity(4096);
        }
        self.template.with_content(&properties, body, &mut self.arena).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.total - self.index, Some(self.total - self.index))
    }
}

impl ExactSizeIterator for Unpacker {}

struct Run<'a> {
    items: u16,
    id: Option<&'a [u8]>,
    correlation_id: Option<&'a [u8]>,
    headers: TableRef<'a>,
}

fn read_run<'a>(input: &mut &'a [u8]) -> Option<Run<'a>> {
    let items = input.try_get_u16().ok().filter(|items| *items > 0)?;
    let flags = input
        .try_get_u8()
        .ok()
        .filter(|flags| flags & !(HAS_ID | HAS_CORRELATION_ID | HAS_HEADERS) == 0)?;
    let mut field = |flag: u8, width: usize| match flags & flag {
        0 => Some(None),
        _ => {
            let len = input.try_get_uint(width).ok()?;
            input.split_off(..len as usize).map(Some)
        }
    };
    let (id, correlation_id) = (field(HAS_ID, 1)?, field(HAS_CORRELATION_ID, 1)?);
    // The broker never parsed these headers, and a retry copy would hand them to it.
    let headers = TableRef::validate(field(HAS_HEADERS, 4)?.unwrap_or_default()).ok()?;
    Some(Run { items, id, correlation_id, headers })
}

/// Checks that the runs describe exactly `total` items, and gives their headers' unpacked size.
fn check_runs(mut runs: &[u8], total: usize) -> Result<usize, MalformedPack> {
    let (mut described, mut bytes, mut id) = (0, 0usize, CountingId::default());
    while !runs.is_empty() {
        let run = read_run(&mut runs)
            .ok_or(MalformedPack("the description of its items cannot be read"))?;
        if let Some(first) = run.id.filter(|_| run.items > 1) {
            id.set(first);
            if id
                .counter
                .and_then(|counter| counter.checked_add(u64::from(run.items) - 1))
                .is_none()
            {
                return Err(MalformedPack("a run's id does not end in a counter"));
            }
        }
        described += usize::from(run.items);
        bytes = bytes.saturating_add(usize::from(run.items) * run.headers.as_bytes().len());
    }
    match described == total {
        true => Ok(bytes),
        false => Err(MalformedPack("it describes more or fewer items than it holds")),
    }
}

fn count_bodies(mut body: &[u8]) -> Result<usize, MalformedPack> {
    let mut count = 0;
    while !body.is_empty() {
        let item = body.try_get_u32().ok().and_then(|len| body.split_off(..len as usize));
        item.ok_or(MalformedPack("an item runs past the end of its body"))?;
        count += 1;
    }
    match count {
        0 => Err(MalformedPack("it holds no item")),
        1..=MAX_UNPACKED_ITEMS => Ok(count),
        _ => Err(MalformedPack("it holds over 65,536 items")),
    }
}

/// The pack's headers, overlaid with an item's own.
fn merge(common: TableRef<'_>, own: TableRef<'_>) -> Table {
    if common.is_empty() || own.is_empty() {
        return if own.is_empty() { common } else { own }.into();
    }
    // A worker believes the record on a pack that it has sent round, so no item may add to it.
    let has_record = common.iter().flatten().any(|(key, _)| is_record(key));
    let own = own.iter().flatten().filter(|(key, _)| !(has_record && is_record(*key)));
    let mut own_keys: Vec<_> = own.clone().map(|(key, _)| key).collect();
    own_keys.sort_unstable();
    let mut merged = Table::from(common);
    merged.retain(|key| own_keys.binary_search(&key).is_err());
    merged.extend(own);
    merged
}

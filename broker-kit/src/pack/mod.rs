//! The pack format: one AMQP message that carries many. `docs/packs.md` describes it for readers
//! in other languages.
//!
//! The body and two headers are Spring AMQP's batch format. A third header holds what differs
//! between items, as a version byte and then *runs*:
//!
//! ```text
//! run = u16 items, u8 flags, [u8 len, id], [u8 len, correlation id], [u32 len, header entries]
//! ```
//!
//! The items of a run share a correlation id and headers. The first has the run's id, and each
//! later one counts up the 16 hexadecimal digits that the id ends in.

mod buffers;
mod read;
mod write;

pub(crate) use buffers::Buffers;
pub use read::{MalformedPack, Unpacker};
pub(crate) use write::{Item, PackWriter};

/// The most items that a publisher may be set to put into one pack.
pub(crate) const MAX_ITEMS: usize = 4096;

const FORMAT_HEADER: &str = "springBatchFormat";
const FORMAT: &str = "lengthHeader4";
const SIZE_HEADER: &str = "amqp_batchSize";
pub(crate) const ITEMS_HEADER: &str = "x-broker-kit-items";
const VERSION: u8 = 1;

const HAS_ID: u8 = 1;
const HAS_CORRELATION_ID: u8 = 2;
const HAS_HEADERS: u8 = 4;

#[inline]
pub(crate) fn is_pack(properties: &amqp_engine::Properties<'_>) -> bool {
    properties.header(FORMAT_HEADER).is_some()
}

/// `counter` as 16 lower-case hexadecimal digits.
#[inline]
pub(crate) fn counter_digits(counter: u64) -> [u8; 16] {
    // Spreads the nibbles over bytes, and maps them all to digits at once.
    const ONES: u128 = u128::MAX / 0xff;
    let mut nibbles = u128::from(counter);
    nibbles = (nibbles | nibbles << 32) & 0x0000_0000_ffff_ffff_0000_0000_ffff_ffff;
    nibbles = (nibbles | nibbles << 16) & 0x0000_ffff_0000_ffff_0000_ffff_0000_ffff;
    nibbles = (nibbles | nibbles << 8) & 0x00ff_00ff_00ff_00ff_00ff_00ff_00ff_00ff;
    nibbles = (nibbles | nibbles << 4) & (ONES * 0x0f);
    let letters = (nibbles + ONES * 6) >> 4 & ONES;
    (nibbles + ONES * u128::from(b'0') + letters * u128::from(b'a' - b'9' - 1)).to_be_bytes()
}

/// An id that can count up: any prefix, then 16 lower-case hexadecimal digits.
#[derive(Debug, Default)]
struct CountingId {
    id: Vec<u8>,
    /// `None` if the id does not end in such digits.
    counter: Option<u64>,
}

impl CountingId {
    fn set(&mut self, id: &[u8]) {
        self.id.clear();
        self.id.extend_from_slice(id);
        self.counter = id.last_chunk::<16>().and_then(|digits| {
            let counter = u64::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()?;
            (counter_digits(counter) == *digits).then_some(counter)
        });
    }

    /// Moves on to the next id, or says that there is none.
    #[inline]
    fn advance(&mut self) -> bool {
        self.counter = self.counter.and_then(|counter| counter.checked_add(1));
        match (self.counter, self.id.last_chunk_mut()) {
            (Some(counter), Some(digits)) => *digits = counter_digits(counter),
            _ => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use amqp_engine::{Message, Properties, Publish, Table};
    use bytes::BytesMut;

    use super::*;

    /// An item's body, id, correlation id and headers.
    type Parts = (Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>, Table);

    fn parts(message: &Message) -> Parts {
        let properties = message.properties();
        let [id, correlation_id] = [properties.message_id, properties.correlation_id]
            .map(|text| text.map(|text| text.as_bytes().to_vec()));
        (message.body().to_vec(), id, correlation_id, properties.headers.unwrap_or_default().into())
    }

    /// Items that mostly continue a run, and break it in every way now and then.
    fn random_items(random: &mut fastrand::Rng) -> Vec<Parts> {
        let mut counter = *random.choice(&[0, 0xfe, u64::MAX - 3]).unwrap();
        let (mut correlation_id, mut headers) = (None, Table::new());
        let item = |_| {
            counter = counter.wrapping_add(1);
            let mut id = Some(format!("id-{counter:016x}").into_bytes());
            match random.u8(..20) {
                0 => id = None,
                1 => id = Some(vec![random.u8(..); random.usize(..=255)]),
                2 => id = Some(format!("id-{counter:016X}").into_bytes()),
                3 => correlation_id = random.bool().then(|| vec![b'c'; random.usize(..=255)]),
                4 => headers = (0..random.u8(..4)).map(|n| (&"abcd"[n.into()..], n)).collect(),
                _ => {}
            }
            (vec![random.u8(..); random.usize(..100)], id, correlation_id.clone(), headers.clone())
        };
        (0..200).map(item).collect()
    }

    fn write(items: &[Parts], max_bytes: usize) -> Vec<Message> {
        let (mut writers, mut scratch) = (Vec::<PackWriter>::new(), BytesMut::new());
        let mut buffers = Buffers::default();
        for (body, id, correlation_id, headers) in items {
            let publish = Publish::new("x", "key", body).properties(Properties {
                message_id: id.as_ref().map(Into::into),
                correlation_id: correlation_id.as_ref().map(Into::into),
                headers: Some(headers.view()).filter(|headers| !headers.is_empty()),
                ..Properties::default()
            });
            let item =
                Item::new(&publish, Default::default(), headers.view(), &mut scratch).unwrap();
            if !writers.last_mut().is_some_and(|writer| writer.push(&item, max_bytes)) {
                writers.push(PackWriter::new(&item, &mut buffers));
            }
        }
        let deliver = |pack: Publish<'_>| {
            Message::new(pack.exchange, pack.routing_key, &pack.properties, pack.body.to_bytes())
        };
        writers.into_iter().map(|writer| writer.finish(&mut buffers, deliver).unwrap()).collect()
    }

    #[test]
    fn what_is_written_is_read_back() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (items, max_bytes) = (random_items(&mut random), 1 << random.u8(7..17));
            let mut read = Vec::new();
            for message in write(&items, max_bytes) {
                assert!(message.body().len() <= max_bytes, "seed {seed}");
                assert!(message.size() - message.body().len() < 8000, "seed {seed}");
                match Unpacker::is_pack(&message) {
                    true => read.extend(Unpacker::new(&message).unwrap().map(|item| parts(&item))),
                    false => read.push(parts(&message)),
                }
            }
            assert_eq!(read, items, "seed {seed}");
        }
    }

    #[test]
    fn counting_ids_take_one_run() {
        let item = |n: u64| (vec![], Some(counter_digits(n).to_vec()), None, Table::new());
        let packs = write(&(0..256).map(item).collect::<Vec<_>>(), 1 << 16);
        let runs = packs[0].properties().header(ITEMS_HEADER).unwrap().as_bytes().unwrap();
        assert_eq!(runs, b"\x01\x01\x00\x01\x100000000000000000");
    }

    #[test]
    fn headers_that_all_items_have_take_no_room_in_their_runs() {
        let headers = Table::new().with("padding", &[0; 500][..]);
        let item = |n: u8| (vec![], Some(vec![n]), None, headers.clone());
        let items: Vec<_> = (0..=255).map(item).collect();
        let read: Vec<_> = Unpacker::new(&write(&items, 1 << 16)[0]).unwrap().collect();
        assert!(read.iter().map(parts).eq(items));
    }

    #[test]
    fn an_item_cannot_add_to_the_record_on_its_pack() {
        let item = |n: i32| (vec![], None, None, Table::new().with("x-broker-kit-failures", n));
        let pack = write(&[item(1), item(2)], 1 << 16).remove(0);
        let record = Table::new().with("x-broker-kit-exchange", "x");
        let mut headers = record.clone();
        headers.extend(pack.properties().headers.unwrap().iter().flatten());
        let properties = Properties { headers: Some(headers.view()), ..pack.properties() };
        let returned = Message::new("q.dlx", "return", &properties, pack.body().clone()).unwrap();
        let read = Unpacker::new(&returned).unwrap().map(|item| parts(&item).3);
        assert!(read.eq([record.clone(), record]));
    }

    #[test]
    fn a_small_pack_cannot_unpack_to_gigabytes() {
        let headers = Table::new().with(FORMAT_HEADER, FORMAT).with("padding", &[0; 100_000][..]);
        let properties = Properties { headers: Some(headers.view()), ..Properties::default() };
        for (items, why) in [(1000, "over 64 MiB"), (65_537, "over 65,536 items")] {
            let pack = Message::new("x", "key", &properties, vec![0; 4 * items].into()).unwrap();
            assert!(Unpacker::new(&pack).unwrap_err().to_string().contains(why));
        }
    }

    #[test]
    fn counter_digits_are_hexadecimal() {
        let mut random = fastrand::Rng::with_seed(1);
        for counter in [0, 9, 10, u64::MAX].into_iter().chain((0..1000).map(|_| random.u64(..))) {
            assert_eq!(counter_digits(counter), format!("{counter:016x}").as_bytes());
        }
    }
}

//! Seeded random tables, properties and streams come back as they went in.

use amqp_codec::method::{BasicDeliver, QueueBind};
use amqp_codec::{
    Array, ContentHeader, Decimal, DeliveryMode, Frame, FrameMax, Payload, Properties, ShortStr,
    Table, TableRef, Value,
};
use bytes::BytesMut;

struct Random<'a> {
    state: u64,
    /// What strings are cut from.
    noise: &'a [u8],
}

/// A value as a tree, to hold the codec's flat bytes against.
#[derive(Debug, PartialEq)]
enum Tree<'a> {
    Scalar(Value<'a>),
    Array(Vec<Tree<'a>>),
    Table(Entries<'a>),
}

type Entries<'a> = Vec<(ShortStr<'a>, Tree<'a>)>;

impl<'a> Random<'a> {
    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(1);
        self.state ^ (self.state >> 32)
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.next() >> 32) as usize % bound
    }

    fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = [0, 1, 2, most, self.below(most)][self.below(5)];
        &self.noise[self.below(256)..][..len]
    }

    fn name(&mut self) -> ShortStr<'a> {
        self.bytes(255).into()
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.below(2) == 0).then(|| make(self))
    }

    fn entries(&mut self, depth: usize) -> Entries<'a> {
        (0..self.below(8)).map(|_| (self.name(), self.tree(depth))).collect()
    }

    fn tree(&mut self, depth: usize) -> Tree<'a> {
        let bits = self.next();
        Tree::Scalar(match self.below(if depth == 0 { 15 } else { 19 }) {
            0 => Value::Bool(bits & 1 == 1),
            1 => Value::I8(bits as i8),
            2 => Value::U8(bits as u8),
            3 => Value::I16(bits as i16),
            4 => Value::U16(bits as u16),
            5 => Value::I32(bits as i32),
            6 => Value::U32(bits as u32),
            7 => Value::I64(bits as i64),
            // One clear bit in the exponent keeps a float finite.
            8 => Value::F32(f32::from_bits(bits as u32 & !(1 << 23))),
            9 => Value::F64(f64::from_bits(bits & !(1 << 52))),
            10 => Decimal { scale: (bits >> 56) as u8, value: bits as i32 }.into(),
            11 => Value::String(self.bytes(300).into()),
            12 => Value::Bytes(self.bytes(300)),
            13 => Value::Timestamp(bits),
            14 => Value::Void,
            15 | 16 => return Tree::Table(self.entries(depth - 1)),
            _ => return Tree::Array((0..self.below(5)).map(|_| self.tree(depth - 1)).collect()),
        })
    }
}

fn for_each_seed(check: impl Fn(&mut Random<'_>, u64)) {
    let noise: Vec<u8> = (0..2048_u32).map(|n| (n * 167) as u8).collect();
    (0..1000).for_each(|seed| check(&mut Random { state: seed, noise: &noise }, seed));
}

fn build(entries: &Entries<'_>) -> Table {
    let mut table = Table::new();
    for (key, tree) in entries {
        with_value(tree, &mut |value| table.extend([(*key, value)]));
    }
    table
}

fn with_value(tree: &Tree<'_>, take: &mut dyn FnMut(Value<'_>)) {
    match tree {
        Tree::Scalar(value) => take(*value),
        Tree::Table(entries) => take(build(entries).view().into()),
        Tree::Array(items) => {
            let mut array = Array::new();
            items.iter().for_each(|item| with_value(item, &mut |value| array.push(value)));
            take(array.view().into());
        }
    }
}

fn read(table: TableRef<'_>) -> Entries<'_> {
    fn tree(value: Value<'_>) -> Tree<'_> {
        match value {
            Value::Table(table) => Tree::Table(read(table)),
            Value::Array(array) => {
                Tree::Array(array.iter().map(Result::unwrap).map(tree).collect())
            }
            scalar => Tree::Scalar(scalar),
        }
    }
    table.iter().map(Result::unwrap).map(|(key, value)| (key, tree(value))).collect()
}

#[test]
fn tables_keep_their_types_values_and_order() {
    for_each_seed(|random, seed| {
        let entries = random.entries(3);
        let table = build(&entries);
        let checked = TableRef::validate(table.view().as_bytes()).unwrap();
        assert_eq!(read(checked), entries, "seed {seed}");
    });
}

#[test]
fn edits_to_a_table_are_those_of_a_list() {
    for_each_seed(|random, seed| {
        let mut entries = random.entries(1);
        let mut table = build(&entries);
        for _ in 0..6 {
            let known = entries.get(random.below(entries.len() + 1));
            let key = known.map_or(random.name(), |entry| entry.0);
            entries.retain(|entry| entry.0 != key);
            match random.maybe(|random| random.tree(1)) {
                Some(tree) => {
                    with_value(&tree, &mut |value| table.insert(key, value));
                    entries.push((key, tree));
                }
                None => table.remove(key),
            }
            assert_eq!(read(table.view()), entries, "seed {seed}");
        }
    });
}

#[test]
fn a_stream_of_frames_decodes_alike_however_it_is_cut() {
    for_each_seed(|random, seed| {
        let table = build(&random.entries(1));
        let properties = Properties {
            content_type: random.maybe(Random::name),
            content_encoding: random.maybe(Random::name),
            headers: random.maybe(|_| table.view()),
            delivery_mode: random.maybe(|random| DeliveryMode(random.next() as u8)),
            priority: random.maybe(|random| random.next() as u8),
            correlation_id: random.maybe(Random::name),
            reply_to: random.maybe(Random::name),
            expiration: random.maybe(Random::name),
            message_id: random.maybe(Random::name),
            timestamp: random.maybe(Random::next),
            kind: random.maybe(Random::name),
            user_id: random.maybe(Random::name),
            app_id: random.maybe(Random::name),
            cluster_id: random.maybe(Random::name),
        };
        let [queue, consumer_tag, exchange, routing_key] = [(); 4].map(|()| random.name());
        let (delivery_tag, flag, arguments) = (random.next(), random.below(2) == 0, table.view());
        let bind = QueueBind { queue, exchange, routing_key, nowait: flag, arguments };
        let deliver =
            BasicDeliver { consumer_tag, delivery_tag, redelivered: flag, exchange, routing_key };
        let frames = [
            Payload::Method(bind.into()),
            Payload::Heartbeat,
            Payload::Method(deliver.into()),
            Payload::Header(ContentHeader { body_size: random.next(), properties }),
            Payload::Body(random.bytes(1500)),
        ]
        .map(|payload| Frame { channel: random.next() as u16, payload });
        let mut wire = BytesMut::new();
        frames.iter().for_each(|frame| frame.encode(FrameMax::DEFAULT, &mut wire).unwrap());

        let (mut decoded, mut start, mut end) = (Vec::new(), 0, 0);
        while end < wire.len() {
            end = wire.len().min(end + 1 + random.below(40));
            while let Some((frame, len)) = Frame::decode(&wire[start..end], 1 << 17).unwrap() {
                decoded.push(frame);
                start += len;
            }
        }
        assert_eq!((&decoded[..], start), (&frames[..], wire.len()), "seed {seed}");
    });
}

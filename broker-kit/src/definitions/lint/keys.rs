//! Sets of routing keys, written as topic patterns.

/// One routing key, or all that match a pattern.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Keys<'a> {
    pub(super) text: &'a str,
    words: Vec<Word<'a>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Word<'a> {
    Literal(&'a str),
    /// `*`
    One,
    /// `#`
    Many,
}

impl<'a> Keys<'a> {
    pub(super) fn exactly(text: &'a str) -> Self {
        // To RabbitMQ the empty key has no words.
        let words = text.split('.').filter(|_| !text.is_empty());
        // AMQP has no key of over 255 bytes, so this only bounds the work on a faulty file.
        Self { text, words: words.take(256).map(Word::Literal).collect() }
    }

    pub(super) fn matching(pattern: &'a str) -> Self {
        let mut keys = Self::exactly(pattern);
        for word in &mut keys.words {
            match word {
                Word::Literal("*") => *word = Word::One,
                Word::Literal("#") => *word = Word::Many,
                _ => {}
            }
        }
        keys
    }

    pub(super) fn any() -> Self {
        Self::matching("#")
    }

    pub(super) fn is_single(&self) -> bool {
        self.words.iter().all(|word| matches!(word, Word::Literal(_)))
    }

    /// Whether every key of `other` is one of these.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.aligns(other, |ours, theirs| match (ours, theirs) {
            (Word::Many, _) => Fit::Stretches,
            (Word::One, Word::One | Word::Literal(_)) => Fit::Matches,
            _ if ours == theirs => Fit::Matches,
            _ => Fit::Differs,
        })
    }

    /// Whether some key belongs to both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.aligns(other, |ours, theirs| match (ours, theirs) {
            (Word::Many, _) | (_, Word::Many) => Fit::Stretches,
            (Word::Literal(ours), Word::Literal(theirs)) if ours != theirs => Fit::Differs,
            _ => Fit::Matches,
        })
    }

    /// Whether the two lists of words can be walked to their ends. A table, since backtracking
    /// takes exponential time on many `#`.
    fn aligns(&self, other: &Self, fit: impl Fn(Word<'a>, Word<'a>) -> Fit) -> bool {
        let (ours, theirs) = (&self.words, &other.words);
        let mut reached = vec![vec![false; theirs.len() + 2]; ours.len() + 2];
        reached[0][0] = true;
        for i in 0..=ours.len() {
            for j in 0..=theirs.len() {
                if !reached[i][j] {
                    continue;
                }
                // Past its end a list has no word, which only a `#` of the other can match.
                match (ours.get(i), theirs.get(j)) {
                    (Some(&our), Some(&their)) => match fit(our, their) {
                        Fit::Matches => reached[i + 1][j + 1] = true,
                        Fit::Stretches => {
                            reached[i + 1][j] = true;
                            reached[i][j + 1] = true;
                        }
                        Fit::Differs => {}
                    },
                    (Some(Word::Many), None) => reached[i + 1][j] = true,
                    (None, Some(Word::Many)) => {
                        reached[i][j + 1] |= fit(Word::One, Word::Many) != Fit::Differs;
                    }
                    _ => {}
                }
            }
        }
        reached[ours.len()][theirs.len()]
    }
}

/// How two words meet.
#[derive(PartialEq)]
enum Fit {
    Matches,
    /// One is a `#`, which ends here or takes the other word in.
    Stretches,
    Differs,
}
